/* Energies and forces from SchNet, with no Python. schnet.py says how to build this.

       ./forces [MOLECULES [THREADS]]

   Each thread holds a handle, and moves its own molecules downhill. The first energies and forces go
   to standard output. */

#include <math.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "schnet.h"

enum { ATOMS = 21, STEPS = 5, MAX_THREADS = 16 };
static const float CUTOFF = 5, STEP_SIZE = 0.01f;

typedef struct {
    int64_t molecules, atoms, pairs, *number, *molecule, *i, *j;
    float (*position)[3], (*force)[3], *reference, *energy;
    int prints;
} box;

static void *zeros(int64_t count, size_t size) {
    void *memory = calloc(count + 1, size);
    if (!memory) fputs("out of memory\n", stderr), exit(1);
    return memory;
}

/* Shaken pieces of a cubic lattice. */
static box make_box(int64_t molecules) {
    const int64_t n = molecules * ATOMS;
    box b = {molecules, n, 0, zeros(n, 8), zeros(n, 8), zeros(n * ATOMS, 8), zeros(n * ATOMS, 8),
             zeros(n, 12), zeros(n, 12), zeros(molecules, 4), zeros(molecules, 4), 0};
    for (int64_t a = 0; a < n; ++a) {
        const int site[3] = {a % ATOMS / 9, a % ATOMS / 3 % 3, a % ATOMS % 3};
        b.number[a] = a % 3 + 1, b.molecule[a] = a / ATOMS;
        for (int k = 0; k < 3; ++k) b.position[a][k] = 1.7 * site[k] + 0.2 * sin(pow(3 * a + k, 2));
    }
    return b;
}

static void free_box(box *b) {
    free(b->number), free(b->molecule), free(b->i), free(b->j);
    free(b->position), free(b->force), free(b->reference), free(b->energy);
}

static void find_neighbours(box *b) {
    b->pairs = 0;
    for (int64_t i = 0; i < b->atoms; ++i)
        for (int64_t j = i - i % ATOMS; j < i - i % ATOMS + ATOMS; ++j) {
            float square = 0;
            for (int k = 0; k < 3; ++k) square += powf(b->position[i][k] - b->position[j][k], 2);
            if (i != j && square < CUTOFF * CUTOFF) b->i[b->pairs] = i, b->j[b->pairs++] = j;
        }
}

static void print(const box *b) {
    for (int64_t m = 0; m < b->molecules; ++m) printf("energy %.8g\n", b->energy[m]);
    for (int64_t a = 0; a < b->atoms; ++a)
        printf("force %.8g %.8g %.8g\n", b->force[a][0], b->force[a][1], b->force[a][2]);
}

static void *relax(void *argument) {
    box *b = argument;
    schnet_handle *handle = schnet_create(0);
    for (int step = 0; step < STEPS; ++step) {
        find_neighbours(b);
        /* schnet.h lists the sizes, the inputs and the results. */
        if (schnet_main(handle, b->atoms, b->atoms, b->pairs, b->molecules, b->number, *b->position,
                        b->i, b->j, b->molecule, b->reference, b->energy, *b->force) != SCHNET_OK)
            fprintf(stderr, "%s\n", schnet_message(handle)), exit(1);
        if (b->prints && step == 0) print(b);
        for (int64_t a = 0; a < b->atoms; ++a)
            for (int k = 0; k < 3; ++k) b->position[a][k] += STEP_SIZE * b->force[a][k];
    }
    schnet_destroy(handle);
    return 0;
}

int main(int count, char **words) {
    const int molecules = count > 1 ? atoi(words[1]) : 1, threads = count > 2 ? atoi(words[2]) : 1;
    if (molecules < 0 || threads < 1 || threads > MAX_THREADS)
        return fprintf(stderr, "usage: %s [MOLECULES [THREADS, up to %d]]\n", *words, MAX_THREADS), 2;
    box boxes[MAX_THREADS];
    pthread_t workers[MAX_THREADS];
    for (int t = 0; t < threads; ++t) {
        boxes[t] = make_box(molecules), boxes[t].prints = t == 0;
        if (pthread_create(&workers[t], 0, relax, &boxes[t])) return fputs("no thread\n", stderr), 1;
    }
    int differs = 0;
    for (int t = 0; t < threads; ++t) {
        pthread_join(workers[t], 0);
        differs |= memcmp(boxes[t].position, boxes[0].position, boxes[t].atoms * sizeof(float[3]));
    }
    for (int t = 0; t < threads; ++t) free_box(&boxes[t]);
    if (differs) fputs("the threads ended with different positions\n", stderr);
    return differs != 0;
}
