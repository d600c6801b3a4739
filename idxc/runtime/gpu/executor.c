// Runs the tapes of tape.py, which says what each instruction takes. executor.py puts the numbers
// of the instructions and registers before this text.
//
// Torch is reached through its Python functions, so that its errors, modes and profiler work as
// ever. Python's few names are declared here, which saves the need for its headers.

#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

typedef int64_t i64;
typedef struct Object Object;

extern Object *PyExc_OverflowError, *PyExc_SystemError;
void Py_IncRef(Object*), Py_DecRef(Object*);
Object *PyErr_Occurred(void), *PyErr_NoMemory(void);
void PyErr_SetString(Object*, const char*);
Object* PyLong_FromLongLong(long long);
long long PyLong_AsLongLong(Object*);
char* PyBytes_AsString(Object*);
ptrdiff_t PyBytes_Size(Object*), PyTuple_Size(Object*), PyList_Size(Object*);
Object *PyBytes_FromStringAndSize(const char*, ptrdiff_t), *PyTuple_New(ptrdiff_t);
Object *PyTuple_GetItem(Object*, ptrdiff_t), *PyList_GetItem(Object*, ptrdiff_t);
int PyTuple_SetItem(Object*, ptrdiff_t, Object*), PyList_SetItem(Object*, ptrdiff_t, Object*);
Object* PySequence_Tuple(Object*);
Object* PyObject_Vectorcall(Object*, Object* const*, size_t, Object*);
Object* PyObject_CallMethod(Object*, const char*, const char*, ...);
Object* PyCFunction_NewEx(void*, Object*, Object*);
void *PyEval_SaveThread(void), PyEval_RestoreThread(void*);

// As cuLaunchKernel and hipModuleLaunchKernel.
typedef int (*Launch)(void* function, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                      unsigned shared, void* stream, void** parameters, void** extra);

typedef struct {
    i64 *registers, count;
    Object *values, *quick, *slow;  // `quick` allocates, or is None if `slow` must
} Frame;

enum { FAILED = -1, REFUSED, DONE };

static Object *none, *address_of, *reinterpret, *out_keyword;

#define OPERAND(word) ((word) & 1 ? (word) >> 1 : r[(word) >> 1])
#define VALUE(slot) PyList_GetItem(frame->values, slot)
#define OBJECT(number) PyTuple_GetItem(objects, number)

// These two take a new reference, which is null after an error.
static int put(Frame* frame, i64 slot, Object* value) {
    return value && !PyList_SetItem(frame->values, slot, value);
}

static int take_number(Object* number, i64* into) {
    if (!number) return 0;
    *into = PyLong_AsLongLong(number);
    Py_DecRef(number);
    return *into != -1 || !PyErr_Occurred();
}

static Object* shared(Object* thing) { return Py_IncRef(thing), thing; }

// Takes new references to its arguments.
static Object* call(Object* function, Object** arguments, i64 count) {
    int are_made = 1;
    for (i64 n = 0; n < count; ++n) are_made &= !!arguments[n];
    Object* result = are_made ? PyObject_Vectorcall(function, arguments, count, 0) : 0;
    for (i64 n = 0; n < count; ++n) Py_DecRef(arguments[n]);
    return result;
}

static Object* tuple_of(const i64* list, const i64* r) {
    Object* tuple = PyTuple_New(list[0]);
    for (i64 n = 0; tuple && n < list[0]; ++n) {
        Object* number = PyLong_FromLongLong(OPERAND(list[1 + n]));
        if (!number) return Py_DecRef(tuple), (Object*)0;
        PyTuple_SetItem(tuple, n, number);
    }
    return tuple;
}

static int read_numbers(Object* tuple, i64* numbers, i64 count) {
    for (i64 n = 0; n < count; ++n) {
        Object* number = PyTuple_GetItem(tuple, n);
        if (!number || !take_number(shared(number), numbers + n)) return 0;
    }
    return 1;
}

// `words` has room for the record's capacity, and for the words that follow a kernel's own.
static int launch(Object* kernel, const i64* record, i64 stream, i64 width, i64 height,
                  i64* words, i64 count) {
    void* parameters[count + TRAILING_WORDS];
    i64 function = record[RECORD_FUNCTION], status = 0;
    const i64 room = record[RECORD_CAPACITY] ? record[RECORD_CAPACITY] : count + TRAILING_WORDS;
    if (room > count) memset(words + count, 0, 8 * (room - count));
    for (i64 n = 0; n < count + TRAILING_WORDS; ++n) parameters[n] = words + n;
    // Asking for the context before each launch would cost more than a rare refusal does.
    for (int is_last = 0;; is_last = 1) {
        if (function) {
            void* thread = PyEval_SaveThread();  // a full queue makes the driver wait
            status = ((Launch)record[RECORD_LAUNCH])((void*)function, width, height, 1,
                record[RECORD_THREADS], 1, 1, record[RECORD_SHARED], (void*)stream, parameters, 0);
            PyEval_RestoreThread(thread);
            if (!status) return 1;
        }
        Object* handle = PyObject_CallMethod(kernel, "recover", "ii", (int)status, is_last);
        if (!take_number(handle, &function)) return 0;
    }
}

static int launch_pairs(Object* kernel, const i64* at, const i64* r) {
    const i64 *record = (const i64*)at[0], count = at[3], *pairs = at + 4;
    i64 words[count + record[RECORD_CAPACITY] + TRAILING_WORDS];
    for (i64 n = 0; n < count; ++n) words[n] = OPERAND(pairs[2 * n]) + OPERAND(pairs[2 * n + 1]);
    return launch(kernel, record, r[STREAM], OPERAND(at[1]), OPERAND(at[2]), words, count);
}

static int call_back(Frame* frame, Object* function, const i64* list) {
    i64* r = frame->registers;
    const i64 count = list[0], *into = list + 1 + count;
    Object* arguments[1 + count];
    arguments[0] = shared(frame->values);
    for (i64 n = 1; n <= count; ++n) arguments[n] = PyLong_FromLongLong(OPERAND(list[n]));
    Object* result = call(function, arguments, 1 + count);
    i64 numbers[1 + into[0]];
    const int is_read = result && read_numbers(result, numbers, into[0]);
    for (i64 n = 0; is_read && n < into[0]; ++n) r[into[1 + n]] = numbers[n];
    return Py_DecRef(result), is_read;
}

static int execute(Frame* frame, Object* tape);

// Another thread may change the list while a tape runs, so each is held.
static int step(Frame* frame, Object* tapes, Object* record_another) {
    int outcome = REFUSED;
    for (ptrdiff_t n = 0; outcome == REFUSED && n < PyList_Size(tapes); ++n) {
        Object* tape = shared(PyList_GetItem(tapes, n));
        outcome = execute(frame, tape);
        Py_DecRef(tape);
    }
    if (outcome != REFUSED) return outcome;
    Object* registers = PyBytes_FromStringAndSize((char*)frame->registers, 8 * frame->count);
    Object* tape = call(record_another, (Object*[]){shared(frame->values), registers}, 2);
    outcome = tape ? execute(frame, tape) : FAILED;
    Py_DecRef(tape);
    if (outcome != REFUSED) return outcome;
    return PyErr_SetString(PyExc_SystemError, "a tape refused the call it was made for"), FAILED;
}

static int make_room(Frame* frame, i64 count) {
    if (count <= frame->count) return 1;
    i64* registers = realloc(frame->registers, 8 * (count += 256));
    if (!registers) return PyErr_NoMemory(), 0;
    memset(registers + frame->count, 0, 8 * (count - frame->count));
    frame->registers = registers, frame->count = count;
    return 1;
}

static int execute(Frame* frame, Object* tape) {
    Object *code = PyTuple_GetItem(tape, 0), *objects = PyTuple_GetItem(tape, 1);
    const i64 *at = (const i64*)PyBytes_AsString(code), *end = at + PyBytes_Size(code) / 8;
    if (!make_room(frame, *at++)) return FAILED;
    i64* r = frame->registers;
    while (at < end) {
        const i64 op = *at++;
        if (op <= IS_LESS) {
            const i64 a = OPERAND(at[1]), b = OPERAND(at[2]);
            i64* result = r + at[0];
            int overflows = 0;
            switch (op) {
            case ADD: overflows = __builtin_add_overflow(a, b, result); break;
            case SUBTRACT: overflows = __builtin_sub_overflow(a, b, result); break;
            case MULTIPLY: overflows = __builtin_mul_overflow(a, b, result); break;
            case DIVIDE: *result = b == -1 ? -a : b ? a / b - (a % b && (a ^ b) < 0) : 0; break;
            case REMAINDER: *result = b && b != -1 ? a % b + (a % b && (a ^ b) < 0) * b : 0; break;
            case AND: *result = a & b; break;
            case OR: *result = a | b; break;
            case SHIFT: *result = a >> (b < 63 ? b : 63); break;
            case IS_LESS: *result = a < b; break;
            }
            if (overflows) return PyErr_SetString(PyExc_OverflowError, "a size overflows"), FAILED;
            at += 3;
            continue;
        }
        int works = 1;
        switch (op) {
        case EQUAL: if (OPERAND(at[0]) != OPERAND(at[1])) return REFUSED; at += 2; break;
        case UNEQUAL: if (OPERAND(at[0]) == OPERAND(at[1])) return REFUSED; at += 2; break;
        case LESS: if (OPERAND(at[0]) >= OPERAND(at[1])) return REFUSED; at += 2; break;
        case AT_MOST: if (OPERAND(at[0]) > OPERAND(at[1])) return REFUSED; at += 2; break;
        case LOAD: r[at[0]] = *(volatile i64*)OPERAND(at[1]), at += 2; break;
        case SKIP: at += 2 + (OPERAND(at[0]) ? 0 : at[1]); break;
        case ADDRESS:
            works = take_number(call(address_of, (Object*[]){shared(VALUE(at[1]))}, 1), r + at[0]);
            at += 2;
            break;
        case BOX: works = put(frame, at[0], PyLong_FromLongLong(OPERAND(at[1]))), at += 2; break;
        case ALLOCATE: {
            const i64 *shape = at + 2, *strides = shape + 1 + shape[0];
            if (VALUE(at[0]) == none) {
                const int is_quick = frame->quick != none;
                Object* second = is_quick ? tuple_of(strides, r) : PyLong_FromLongLong(at[0]);
                Object* arguments[] = {tuple_of(shape, r), second, shared(OBJECT(at[1]))};
                works = put(frame, at[0], call(is_quick ? frame->quick : frame->slow, arguments, 3));
            }
            at = strides + 1 + strides[0];
            break;
        }
        case MOVE:
            works = put(frame, at[0], shared(VALUE(at[1]))) && put(frame, at[1], shared(none));
            at += 2;
            break;
        case FREE: works = put(frame, *at++, shared(none)); break;
        case VIEW: {
            const i64 *shape = at + 3, *strides = shape + 1 + shape[0];
            Object* arguments[] = {shared(VALUE(at[1])), tuple_of(shape, r), tuple_of(strides, r),
                                   PyLong_FromLongLong(OPERAND(at[2]))};
            works = put(frame, at[0], call(reinterpret, arguments, 4));
            at = strides + 1 + strides[0];
            break;
        }
        case PRODUCT: {
            Object* arguments[4];
            for (i64 n = 0; n < at[1]; n++) arguments[n] = VALUE(at[2 + n]);
            Object* result = PyObject_Vectorcall(OBJECT(at[0]), arguments, at[1] - 1, out_keyword);
            works = !!result, Py_DecRef(result), at += 2 + at[1];
            break;
        }
        case CALL:
            works = call_back(frame, OBJECT(at[0]), at + 1);
            at += 2 + at[1];
            at += 1 + at[0];
            break;
        case LAUNCH: works = launch_pairs(OBJECT(at[0]), at + 1, r), at += 5 + 2 * at[4]; break;
        case STEP:
            works = step(frame, OBJECT(at[0]), OBJECT(at[1])) == DONE;
            r = frame->registers, at += 2;
            break;
        }
        if (!works) return FAILED;
    }
    return DONE;
}

// run(tape, values, numbers, quick, slow): the numbers go into the first registers.
static Object* run(Object* self, Object* const* arguments, ptrdiff_t count) {
    Frame frame = {0, 0, arguments[1], arguments[3], arguments[4]};
    const i64 given = PyTuple_Size(arguments[2]);
    const int works = make_room(&frame, 1 + given)
        && read_numbers(arguments[2], frame.registers, given)
        && execute(&frame, arguments[0]) != FAILED;
    free(frame.registers);
    return works ? shared(none) : 0;
}

// launch(kernel, (record, stream, width, height), words)
static Object* launch_now(Object* self, Object* const* arguments, ptrdiff_t given) {
    i64 head[4];
    if (!read_numbers(arguments[1], head, 4)) return 0;
    Object* tuple = PySequence_Tuple(arguments[2]);
    if (!tuple) return 0;
    const i64 *record = (const i64*)head[0], count = PyTuple_Size(tuple);
    i64 words[count + record[RECORD_CAPACITY] + TRAILING_WORDS];
    const int works = read_numbers(tuple, words, count)
        && launch(arguments[0], record, head[1], head[2], head[3], words, count);
    Py_DecRef(tuple);
    return works ? shared(none) : 0;
}

// Takes the four objects that are kept above, and gives the two functions.
Object* idx_functions(Object* kept) {
    enum { METH_FASTCALL = 0x80 };
    static struct { const char* name; void* function; int flags; const char* doc; } methods[] = {
        {"run", run, METH_FASTCALL}, {"launch", launch_now, METH_FASTCALL}};
    Object** places[] = {&none, &address_of, &reinterpret, &out_keyword};
    for (int n = 0; n < 4; ++n) *places[n] = shared(PyTuple_GetItem(kept, n));
    Object* functions = PyTuple_New(2);
    for (int n = 0; functions && n < 2; ++n)
        PyTuple_SetItem(functions, n, PyCFunction_NewEx(methods + n, 0, 0));
    return functions;
}
