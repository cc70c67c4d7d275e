#define _GNU_SOURCE
#include "digest_check.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "messages.h"

enum { MOST_THREADS = 8 }; /* memory has no bandwidth for more */

/* Threads share the pieces of all tensors, numbered in the file's order. */
struct DigestCheck {
    const Container *container;
    atomic_size_t next_piece;
    atomic_bool has_failed; /* or was given up */
    rpk_error error;        /* of the first failure */
    pthread_t threads[MOST_THREADS];
    int thread_count;
};

static void check_piece(DigestCheck *check, const rpk_tensor *tensor, size_t piece) {
    const Container *container = check->container;
    for (int plane = tensor->keeps_raw ? RPK_RAW_PLANE : 0; plane < (int)tensor->plane_count; plane++) {
        const uint64_t offset = plane == RPK_RAW_PLANE ? tensor->raw_offset : tensor->planes[plane].offset;
        rpk_error error;
        if (rpk_check_piece(container->contents, tensor, plane, piece, container->bytes + offset, &error)) continue;
        if (!atomic_exchange(&check->has_failed, true)) check->error = error;
    }
}

static void *check_pieces(void *shared) {
    DigestCheck *check = shared;
    const rpk_container *contents = check->container->contents;
    size_t pieces_before = 0;
    size_t taken = check->next_piece++;
    for (size_t index = 0; index < rpk_tensor_count(contents); index++) {
        const rpk_tensor *tensor = rpk_tensor_at(contents, index);
        for (; taken < pieces_before + tensor->piece_count && !check->has_failed; taken = check->next_piece++)
            check_piece(check, tensor, taken - pieces_before);
        pieces_before += tensor->piece_count;
    }
    return NULL;
}

static int core_count(void) {
    cpu_set_t cores;
    return sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : MOST_THREADS;
}

DigestCheck *digest_check_begin(const Container *container) {
    DigestCheck *check = allocate(1, sizeof *check);
    check->container = container;
    const int others = (core_count() < MOST_THREADS ? core_count() : MOST_THREADS) - 1;
    while (check->thread_count < others &&
           pthread_create(&check->threads[check->thread_count], NULL, check_pieces, check) == 0)
        check->thread_count++;
    return check;
}

static void wait_for_threads(DigestCheck *check) {
    while (check->thread_count > 0) pthread_join(check->threads[--check->thread_count], NULL);
}

bool digest_check_finish(DigestCheck *check) {
    check_pieces(check);
    wait_for_threads(check);
    if (check->has_failed) say("%s %s", check->container->name, check->error.message);
    return !check->has_failed;
}

void digest_check_free(DigestCheck *check) {
    if (!check) return;
    check->has_failed = true;
    wait_for_threads(check);
    free(check);
}
