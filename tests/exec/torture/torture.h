/* What the parts of the torture program share. */
#pragma once

#include "../driver/calls.h"

extern struct options {
    /* A 64th of the budget, in words. Every size is a multiple or a part of it. */
    size_t unit;
    u64 seed, operations, seconds, threads;
    /* Whether a call that fails is made once more. */
    int retry;
    /* The file of the kernels' code, on a real card. */
    const char *ptx;
} options;

/* Each takes a destination, a source, a count of words and an amount. */
enum kernel { ADD, CHECKSUM, DELAY };

_Noreturn void fail(const char *format, ...);
#define OK(call)                                               \
    do {                                                       \
        int code = (call);                                     \
        if (code && options.retry) code = (call);              \
        if (code) fail("%s gave %d", #call, code);             \
    } while (0)

void start_driver(void);
/* Makes the context current. */
void start_thread(void);
void launch(enum kernel kernel, u64 stream, u64 to, u64 from, u64 count, u64 amount);
/* Fails if the stand-in has seen a race or a broken rule. */
void check_driver(void);
u64 checksum(const u64 *words, size_t count);

/* Works until the operations or the seconds are used up. Returns the count of operations. */
u64 work(u64 seed);
