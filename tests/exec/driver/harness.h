/* What the programs share: checks, data whose every word is known, and ballast.
 *
 * A program sets its data up, calls `churn` to push it off a device of 4 MiB, uses it, and checks
 * each word on the host. The device memory that it leaves is freed after it. */
#pragma once

#include "calls.h"

typedef uint32_t word;
enum { WORDS = 1 << 16, BYTES = WORDS * sizeof(word) };
/* The same words as a matrix. */
enum { WIDTH = 1024, HEIGHT = WORDS / WIDTH, ROW = WIDTH * sizeof(word) };

/* The argument of the kernel `add_to_group`: buffers, up to the first 0. */
typedef struct {
    u64 members[40];
} group;
/* What the kernels `follow_*` look for. They store `from` plus one at `to`. */
typedef struct {
    u64 to, from;
} table;
#define DISGUISE 0x5a5a5a5a5a5a5a5aull

extern u64 context, module;

void enlist(const char *name, void (*program)(void));
#define PROGRAM(name)                                                                 \
    static void name(void);                                                           \
    __attribute__((constructor)) static void enlist_##name(void) { enlist(#name, name); } \
    static void name(void)

_Noreturn void fail(const char *file, int line, const char *format, ...);
#define REQUIRE(condition) ((condition) ? (void)0 : fail(__FILE__, __LINE__, "%s", #condition))
#define OK(call)                                                         \
    do {                                                                 \
        int code = (call);                                               \
        if (code) fail(__FILE__, __LINE__, "%s gave %d", #call, code);   \
    } while (0)
/* Waits for every stream. Then each word `i` at a device or host address must be `right`. */
#define EXPECT(address, count, right)                                                       \
    do {                                                                                    \
        const word *got = fetch(address, count);                                            \
        for (size_t i = 0; i < (count); i++)                                                \
            if (got[i] != (word)(right))                                                    \
                fail(__FILE__, __LINE__, "word %zu of %s is %u, not %u", i, #address, got[i], \
                     (word)(right));                                                        \
    } while (0)

/* The arguments are 64-bit values. */
#define LAUNCH(name, stream, ...) launch(kernel(name), stream, (u64[4]){__VA_ARGS__})

static inline word noise(word seed, size_t i) {
    word x = (word)i * 2654435761u + seed * 0x85ebca6bu;
    return x ^ x >> 15;
}

/* Valid until the thread's next call. */
const word *fetch(u64 address, size_t count);
u64 kernel(const char *name);
void launch(u64 function, u64 stream, u64 arguments[4]);
/* Device, pinned or pageable memory that holds `noise(seed, i)`. */
u64 buffer_of(word seed, size_t count);
u64 buffer(word seed);
void buffers(u64 *all, word count);
u64 pinned(word seed);
u64 pageable(word seed);
u64 new_stream(void);
/* Makes `later` wait for what `earlier` has queued. */
void order(u64 earlier, u64 later);
/* Uses 6 MiB of other allocations, and waits for the device. */
void churn(void);
/* After a reset: forgets the memory and the module, and makes the module and the ballast anew. */
void start_again(void);
/* Drops the stand-in's complaints about calls that were wrong on purpose. */
void forgive(void);
