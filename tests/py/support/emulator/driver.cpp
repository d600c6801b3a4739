// The few calls of the GPU driver that idxc makes, on the CPU.
//
// Each thread of a block is a fiber, which runs until it ends or must wait for a barrier or a
// shuffle. Waves take turns in the chosen order, and each goes as far as it can before the next
// starts, which exposes a missing barrier. A module's image is the path of a shared library.

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>
#include <unistd.h>

#include <mutex>

#define EMULATOR_ITSELF
#include "device.h"

typedef unsigned long long Bits;

extern "C" {
Index threadIdx, blockIdx, blockDim, gridDim;
int emulator_wave = 32, emulator_reversed, emulator_stops_at_once;
Bits emulator_unpacked, emulator_wide_numbers, emulator_wide_plans, emulator_launches, emulator_atomics;
}

namespace {

enum { MAX_THREADS = 1024, STACK_BYTES = 1 << 18 };
enum Status { SUCCESS, INVALID_VALUE, INVALID_IMAGE = 200, INVALID_CONTEXT, NOT_FOUND = 500, FAILED = 719 };
enum State { NEW, READY, AT_SHUFFLE, AT_BARRIER, DONE };

#ifdef __x86_64__
// swapcontext makes a system call, and ASan then clears the whole stack's shadow.
struct Context { void* stack_pointer; };
extern "C" void switch_stacks(Context* from, Context* to);
asm(".text; switch_stacks: push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15;"
    "mov %rsp, (%rdi); mov (%rsi), %rsp;"
    "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret");
void make(Context* context, char* stack, void (*function)()) {
    void** top = (void**)(stack + STACK_BYTES) - 2;
    *top = (void*)function;
    context->stack_pointer = top - 6;
}
#else
typedef ucontext_t Context;
void switch_stacks(Context* from, Context* to) { swapcontext(from, to); }
void make(Context* context, char* stack, void (*function)()) {
    getcontext(context);
    context->uc_stack = {stack, 0, STACK_BYTES};
    makecontext(context, function, 0);
}
#endif

struct Thread { State state; Context* fiber; Bits team, sent, received; int distance; };
struct Module { void* library; Bits unpacked, wide_numbers, wide_plans; };
struct Function { void (*run)(const void*); const Module* module; };

Thread threads[MAX_THREADS];
Context scheduler, *idle[MAX_THREADS];
int idle_count;
const Function* function;
const void* argument;
const char* failure;
thread_local bool has_context;

void wait(State state) {
    Thread& self = threads[threadIdx.x];
    self.state = state;
    switch_stacks(self.fiber, &scheduler);
}

// A fiber outlives its thread, and is given to the next.
void fiber_main() {
    for (;;) {
        function->run(argument);
        idle[idle_count++] = threads[threadIdx.x].fiber;
        wait(DONE);
    }
}

void resume(unsigned number) {
    Thread& thread = threads[number];
    if (thread.state == NEW && idle_count) {
        thread.fiber = idle[--idle_count];
    } else if (thread.state == NEW) {
        thread.fiber = (Context*)malloc(sizeof(Context));
        make(thread.fiber, (char*)aligned_alloc(64, STACK_BYTES), fiber_main);
    }
    threadIdx.x = number;
    switch_stacks(&scheduler, thread.fiber);
}

// Completes this lane's shuffle if its whole team has come to the same one.
bool finish_shuffle(Thread* wave, int lane) {
    const Bits team = wave[lane].team;
    const int distance = wave[lane].distance;
    for (Bits rest = team; rest; rest &= rest - 1) {
        const Thread& other = wave[__builtin_ctzll(rest)];
        if (other.state != AT_SHUFFLE || other.team != team || other.distance != distance) return false;
    }
    for (Bits rest = team; rest; rest &= rest - 1) {
        const int member = __builtin_ctzll(rest);
        wave[member].received = wave[member ^ distance].sent;
        wave[member].state = READY;
    }
    return true;
}

void run_wave(unsigned first) {
    const int lanes = blockDim.x - first < (unsigned)emulator_wave ? blockDim.x - first : emulator_wave;
    for (bool has_moved = true; has_moved;) {
        has_moved = false;
        for (int step = 0; step < lanes; ++step) {
            const int lane = emulator_reversed ? lanes - 1 - step : step;
            if (threads[first + lane].state <= READY) resume(first + lane);
        }
        for (int lane = 0; lane < lanes; ++lane)
            if (threads[first + lane].state == AT_SHUFFLE) has_moved |= finish_shuffle(threads + first, lane);
    }
}

void run_block() {
    const unsigned waves = (blockDim.x + emulator_wave - 1) / emulator_wave;
    for (unsigned t = 0; t < blockDim.x; ++t) threads[t].state = NEW;
    while (!failure) {
        for (unsigned step = 0; step < waves; ++step)
            run_wave((emulator_reversed ? waves - 1 - step : step) * emulator_wave);
        unsigned counts[DONE + 1] = {};
        for (unsigned t = 0; t < blockDim.x; ++t) ++counts[threads[t].state];
        if (counts[AT_SHUFFLE]) failure = "a shuffle waits for a lane that never comes";
        if (counts[AT_BARRIER] && counts[DONE]) failure = "a barrier waits for a thread that has ended";
        if (!counts[AT_BARRIER]) return;
        for (unsigned t = 0; t < blockDim.x; ++t) threads[t].state = READY;
    }
}

}  // namespace

extern "C" {

void emulator_note_atomic() { ++emulator_atomics; }
void emulator_trap() { failure = "a kernel trapped"; }
// 64 cycles to a unit, at 2 GHz. Sleeps are gathered, since the host's own are never that short.
void emulator_sleep(int units) {
    static long nanoseconds;
    if ((nanoseconds += 32 * units) > 10000000) usleep(nanoseconds / 1000), nanoseconds = 0;
}
void __syncthreads() { wait(AT_BARRIER); }

Bits emulator_shuffle_xor(Bits team, Bits bits, int distance) {
    Thread& self = threads[threadIdx.x];
    const int lane = threadIdx.x % emulator_wave;
    const bool fits = emulator_wave == 64 || !(team >> emulator_wave);
    if (!fits || distance >= emulator_wave || !(team >> lane & team >> (lane ^ distance) & 1)) {
        failure = "a shuffle reaches outside its team";
        return bits;
    }
    self.team = team, self.sent = bits, self.distance = distance;
    wait(AT_SHUFFLE);
    return self.received;
}

int cuThreadExchangeStreamCaptureMode(int*) { return SUCCESS; }
int cuCtxGetCurrent(void** context) { return *context = has_context ? &scheduler : nullptr, SUCCESS; }
int cuDeviceGet(int* device, int ordinal) { return *device = ordinal, SUCCESS; }
int cuDevicePrimaryCtxRetain(void** context, int) { return *context = &scheduler, SUCCESS; }
int cuCtxSetCurrent(void* context) { return has_context = context == &scheduler, SUCCESS; }
int cuGetErrorString(int, const char** text) { return *text = failure, SUCCESS; }

// The image is the library's path, after the three macros that are run-time choices here.
int cuModuleLoadData(Module** module, const char* image) {
    if (!has_context) return INVALID_CONTEXT;
    Module found;
    int length;
    sscanf(image, "%llu %llu %llu %n", &found.unpacked, &found.wide_numbers, &found.wide_plans, &length);
    if (!(found.library = dlopen(image + length, RTLD_NOW))) return failure = dlerror(), INVALID_IMAGE;
    *module = (Module*)memcpy(malloc(sizeof found), &found, sizeof found);
    return SUCCESS;
}

int cuModuleGetFunction(Function** handle, const Module* module, const char* name) {
    const Function found = {(void (*)(const void*))dlsym(module->library, name), module};
    if (!found.run) return failure = dlerror(), NOT_FOUND;
    *handle = (Function*)memcpy(malloc(sizeof found), &found, sizeof found);
    return SUCCESS;
}

int cuLaunchKernel(const Function* launched, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                   unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                   void* stream, void** arguments, void** extra) {
    static std::mutex device;  // which runs one kernel at a time
    const std::lock_guard<std::mutex> lock(device);
    failure = nullptr;
    if (!has_context) return INVALID_CONTEXT;
    const bool is_grid = grid_x && grid_y && grid_y < 65536 && grid_z == 1 && (Bits)grid_x * block_x < 1ull << 32;
    const bool is_block = block_x && block_x <= MAX_THREADS && block_y == 1 && block_z == 1;
    if (!is_grid || !is_block || shared_bytes || stream || extra) return INVALID_VALUE;
    function = launched, argument = arguments[0];
    emulator_unpacked = launched->module->unpacked;
    emulator_wide_plans = launched->module->wide_plans;
    // No test can afford sizes that need the wide code, so it rides along with the wide waves.
    emulator_wide_numbers = launched->module->wide_numbers || emulator_wave == 64;
    gridDim = {grid_x, grid_y, 1}, blockDim = {block_x, 1, 1};
    ++emulator_launches;
    const Bits blocks = (Bits)grid_x * grid_y;
    for (Bits step = 0; step < blocks && !failure; ++step) {
        const Bits block = emulator_reversed ? blocks - 1 - step : step;
        blockIdx = {(unsigned)(block % grid_x), (unsigned)(block / grid_x), 0};
        run_block();
    }
    return failure ? FAILED : SUCCESS;
}
}
