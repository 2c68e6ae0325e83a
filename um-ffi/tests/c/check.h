// What the C tests share: assertions, and a device that is the calling thread on the simulator and
// the stand-in driver elsewhere. UM_BACKEND says which.

#define _POSIX_C_SOURCE 200809L
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "um.h"

#define PAGE ((size_t)64 << 10)
#define BUDGET (16 * PAGE)

#define CHECK(claim) check(!!(claim), #claim, __FILE__, __LINE__)
#define OK(call) CHECK((call) == UM_OK)
#define FAILS(call, code, words) CHECK((call) == UM_ERROR_##code && strstr(um_last_error(), words))

static inline void check(int holds, const char *claim, const char *file, int line) {
    if (!holds) {
        fprintf(stderr, "%s:%d: %s\nlast error: %s\n", file, line, claim, um_last_error());
        _Exit(1);
    }
}

static inline int on(const char *backend) { return !strcmp(getenv("UM_BACKEND"), backend); }

static inline void *driver(const char *name) {
    void *library = dlopen("libcuda.so.1", RTLD_NOW);
    CHECK(library && dlsym(library, "um_standin_marker") && dlsym(library, name));
    return dlsym(library, name);
}

#define CU(name, types, ...) CHECK(((int(*) types)driver(#name))(__VA_ARGS__) == 0)

static inline um_manager *manager_on(const int *ordinals, size_t count) {
    if (!on("sim")) driver("cuInit");
    um_options options = {.size = sizeof options, .budget = BUDGET, .page_size = PAGE,
                          .devices = ordinals, .device_count = count};
    um_manager *manager;
    OK(um_manager_create(&options, &manager));
    return manager;
}

// A non-blocking stream of the device's primary context, which becomes current.
static inline void *new_stream(int ordinal) {
    void *context, *stream = NULL;
    if (on("sim")) return stream;
    CU(cuInit, (unsigned), 0);
    CU(cuDevicePrimaryCtxRetain, (void **, int), &context, ordinal);
    CU(cuCtxSetCurrent, (void *), context);
    CU(cuStreamCreate, (void **, unsigned), &stream, 1);
    return stream;
}

static inline void end_stream(void *stream, int ordinal) {
    if (on("sim")) return;
    CU(cuStreamDestroy_v2, (void *), stream);
    CU(cuDevicePrimaryCtxRelease_v2, (int), ordinal);
}

// The stand-in runs these only when something waits for them.
static inline void device_fill(void *to, int value, size_t bytes, void *stream) {
    if (on("sim")) memset(to, value, bytes);
    else CU(cuMemsetD8Async, (void *, unsigned char, size_t, void *), to, value, bytes, stream);
}

static inline void device_copy(void *to, void *from, size_t bytes, void *stream) {
    if (on("sim")) memcpy(to, from, bytes);
    else CU(cuMemcpyAsync, (void *, void *, size_t, void *), to, from, bytes, stream);
}

static inline void check_driver(int with_leaks) {
    if (on("sim")) return;
    char lines[4096] = "";
    int (*problems)(int, char *, size_t) = (int (*)(int, char *, size_t))driver("um_standin_problems");
    problems(with_leaks, lines, sizeof lines);
    fputs(lines, stderr);
    CHECK(!lines[0]);
}

static inline int holds(um_buffer *buffer, size_t offset, size_t bytes, int value) {
    unsigned char *copy = malloc(bytes);
    OK(um_read(buffer, offset, bytes, copy));
    size_t same = 0;
    while (same < bytes && copy[same] == value) same++;
    free(copy);
    return same == bytes;
}

static inline um_range range_of(um_buffer *buffer, size_t offset, size_t bytes, int access) {
    um_range range = {.size = sizeof range, .buffer = buffer, .offset = offset, .bytes = bytes,
                      .access = access};
    return range;
}

static inline um_stats stats_of(um_buffer *buffer) {
    um_stats stats = {.size = sizeof stats};
    OK(um_buffer_stats(buffer, &stats));
    return stats;
}
