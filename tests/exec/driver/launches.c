/* Each way to launch a kernel, from several streams, threads and processes. */
#include <pthread.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "harness.h"

PROGRAM(launch_forms) {
    u64 all[8], values[4][3], library, from_library, stream = new_stream();
    void *params[4][3];
    buffers(all, 8);
    for (int n = 0; n < 4; n++) {
        values[n][0] = all[n], values[n][1] = all[n + 4], values[n][2] = 5;
        for (int k = 0; k < 3; k++) params[n][k] = &values[n][k];
    }
    size_t size = sizeof values[2];
    void *packed[] = {(void *)1, values[2], (void *)2, &size, NULL};
    launch_config config = {{1, 1, 1}, {1, 1, 1}, .stream = stream};
    OK(cu.cuLibraryLoadData(&library, "", 0, 0, 0, 0, 0, 0));
    OK(cu.cuLibraryGetKernel(&from_library, library, "add"));
    churn();
    OK(cu.cuLaunchKernelEx(&config, kernel("add"), params[0], NULL));
    OK(cu.cuLaunchCooperativeKernel(kernel("add"), 1, 1, 1, 1, 1, 1, 0, 0, params[1]));
    OK(cu.cuLaunchKernel(kernel("add"), 1, 1, 1, 1, 1, 1, 0, PER_THREAD_STREAM, NULL, packed));
    OK(cu.cuLaunchKernel(from_library, 1, 1, 1, 1, 1, 1, 0, stream, params[3], NULL));
    churn();
    for (word n = 0; n < 4; n++) EXPECT(all[n], WORDS, noise(n + 4, i) + 5);
}

PROGRAM(past_the_budget) {
    group all;
    buffers(all.members, 40);
    u64 whole = buffer_of(7, 40 * WORDS);
    for (int round = 0; round < 2; round++)
        OK(cu.cuLaunchKernel(kernel("add_to_group"), 1, 1, 1, 1, 1, 1, 0, 0, (void *[]){&all}, NULL));
    for (word n = 0; n < 40; n++) EXPECT(all.members[n], WORDS, noise(n, i) + 2);
    EXPECT(whole, 40 * WORDS, noise(7, i));
}

/* Buffers pass from stream to stream, ordered by events alone. */
PROGRAM(streams) {
    u64 all[32], streams[] = {new_stream(), new_stream(), new_stream(), new_stream()};
    buffers(all, 32);
    for (word round = 0; round < 5; round++) {
        for (word s = 0; s < 4; s++)
            for (word n = (s + round) % 4; n < 32; n += 4) LAUNCH("add", streams[s], all[n], all[n], n);
        for (word s = 0; s < 4; s++) order(streams[(s + 1) % 4], streams[s]);
    }
    /* Their work is still queued. */
    for (word s = 0; s < 4; s++) OK(cu.cuStreamDestroy(streams[s]));
    for (word n = 0; n < 32; n++) EXPECT(all[n], WORDS, noise(n, i) + 5 * n);
}

static u64 common;

static void *add_along_chains(void *number) {
    u64 t = (u64)number, chain[6];
    OK(cu.cuCtxSetCurrent(context));
    u64 stream = t % 3 == 0 ? new_stream() : t % 3 == 1 ? PER_THREAD_STREAM : 0;
    for (int round = 0; round < 3; round++) {
        for (int n = 0; n < 6; n++) {
            OK(cu.cuMemAlloc(&chain[n], BYTES));
            LAUNCH("add", stream, chain[n], n ? chain[n - 1] : common, t);
        }
        EXPECT(chain[5], WORDS, noise(1, i) + 6 * t);
        for (int n = 0; n < 6; n++) OK(cu.cuMemFree(chain[n]));
    }
    return NULL;
}

/* All read one buffer at once, and each writes its own. */
PROGRAM(threads) {
    pthread_t threads[6];
    common = buffer(1);
    for (u64 t = 0; t < 6; t++) OK(pthread_create(&threads[t], NULL, add_along_chains, (void *)t));
    for (int t = 0; t < 6; t++) OK(pthread_join(threads[t], NULL));
}

static void double_words(void *words) {
    for (size_t i = 0; i < WORDS; i++) ((word *)words)[i] *= 2;
}

PROGRAM(host_functions) {
    u64 all[24], staging = pinned(0), stream = new_stream();
    buffers(all, 24);
    for (word n = 0; n < 24; n++) {
        OK(cu.cuMemcpyAsync(staging, all[n], BYTES, stream));
        OK(cu.cuLaunchHostFunc(stream, double_words, staging));
        LAUNCH("add", stream, all[n], staging, 1);
    }
    for (word n = 0; n < 24; n++) EXPECT(all[n], WORDS, noise(n, i) * 2 + 1);
}

/* A child cannot use the driver. Its calls fail, and its exit handlers leave the parent alone. */
PROGRAM(forked) {
    u64 all[24], more;
    buffers(all, 24);
    for (word n = 0; n < 24; n++) LAUNCH("add", 0, all[n], all[n], 1);
    pid_t child = fork();
    if (!child) {
        alarm(20);
        REQUIRE(cu.cuMemAlloc(&more, BYTES) == NOT_INITIALIZED);
        REQUIRE(cu.cuMemsetD8(all[0], 0, BYTES) == NOT_INITIALIZED);
        REQUIRE(cu.cuMemFree(all[0]) == NOT_INITIALIZED);
        exit(0);
    }
    int status;
    REQUIRE(waitpid(child, &status, 0) == child && status == 0);
    for (word n = 0; n < 24; n++) EXPECT(all[n], WORDS, noise(n, i) + 1);
}
