/* Each way to get and free device memory, and the questions that can be asked about it. */
#include "harness.h"

static const memory_properties ON_DEVICE = {.kind = 1, .location = {1, 0}};

/* Odd sizes, from a word to many pages. Half are replaced in each round. */
PROGRAM(plain) {
    const size_t counts[] = {1, 100, 4097, 30001, WORDS - 1, WORDS + 1, 5 * WORDS + 3, 7};
    u64 live[8] = {0};
    word seeds[8];
    for (word round = 0; round < 4; round++) {
        for (word n = 0; n < 8; n++) {
            if (round && n % 2 == round % 2) continue;
            OK(cu.cuMemFree(live[n]));
            OK(cu.cuMemAlloc(&live[n], counts[n] * sizeof(word)));
            REQUIRE(live[n] % 256 == 0);
            LAUNCH("fill", 0, live[n], counts[n], seeds[n] = 8 * round + n);
        }
        churn();
        for (word n = 0; n < 8; n++) EXPECT(live[n], counts[n], noise(seeds[n], i));
    }
    for (word n = 0; n < 8; n++) OK(cu.cuMemFree(live[n]));
}

PROGRAM(pitched) {
    u64 matrix;
    size_t pitch;
    OK(cu.cuMemAllocPitch(&matrix, &pitch, 4004, 100, 4));
    REQUIRE(pitch >= 4004 && pitch % 256 == 0);
    LAUNCH("fill", 0, matrix, pitch / 4 * 100, 1);
    churn();
    EXPECT(matrix, pitch / 4 * 100, noise(1, i));
    OK(cu.cuMemFree(matrix));
}

/* Each link is freed on one stream while the other has yet to run, and its memory is soon reused. */
PROGRAM(stream_ordered) {
    u64 streams[] = {new_stream(), new_stream()}, first = buffer(1), last = 0, next;
    for (word n = 0; n < 40; n++, last = next) {
        order(streams[(n + 1) % 2], streams[n % 2]);
        OK(cu.cuMemAllocAsync(&next, BYTES + n % 3 * 4096, streams[n % 2]));
        LAUNCH("add", streams[n % 2], next, last ? last : first, 1);
        OK(cu.cuMemFreeAsync(last, streams[n % 2]));
        if (n == 20) churn();
    }
    EXPECT(last, WORDS, noise(1, i) + 40);
    OK(cu.cuMemFree(last));
}

/* Nothing orders the two streams, so what one frees is not yet the other's to use. */
PROGRAM(unordered_reuse) {
    u64 streams[] = {new_stream(), new_stream()}, sums[] = {buffer(0), buffer(1)}, scratch;
    for (word n = 0; n < 40; n++) {
        OK(cu.cuMemAllocAsync(&scratch, BYTES, streams[n % 2]));
        LAUNCH("add", streams[n % 2], scratch, sums[n % 2], 1);
        LAUNCH("add", streams[n % 2], sums[n % 2], scratch, 1);
        OK(cu.cuMemFreeAsync(scratch, streams[n % 2]));
        if (n == 19) churn();
    }
    for (word n = 0; n < 2; n++) EXPECT(sums[n], WORDS, noise(n, i) + 40);
}

static u64 pool_figure(u64 pool, unsigned which) {
    u64 value;
    OK(cu.cuMemPoolGetAttribute(pool, which, &value));
    return value;
}

PROGRAM(pools) {
    enum { RESERVED = 5, USED = 7, USED_HIGH = 8 };
    u64 pools[2], all[20], stream = new_stream();
    OK(cu.cuMemPoolCreate(&pools[0], &ON_DEVICE));
    OK(cu.cuDeviceGetDefaultMemPool(&pools[1], 0));
    for (int p = 0; p < 2; p++) {
        OK(cu.cuMemPoolSetAttribute(pools[p], USED_HIGH, &(u64){0}));
        for (word n = 0; n < 20; n++) {
            OK(cu.cuMemAllocFromPoolAsync(&all[n], BYTES, pools[p], stream));
            LAUNCH("fill", stream, all[n], WORDS, n);
        }
        churn();
        REQUIRE(pool_figure(pools[p], USED) == 20 * BYTES);
        REQUIRE(pool_figure(pools[p], RESERVED) >= 20 * BYTES);
        for (word n = 0; n < 20; n++) {
            EXPECT(all[n], WORDS, noise(n, i));
            OK(cu.cuMemFreeAsync(all[n], stream));
        }
        OK(cu.cuStreamSynchronize(stream));
        REQUIRE(pool_figure(pools[p], USED) == 0 && pool_figure(pools[p], USED_HIGH) == 20 * BYTES);
    }
}

static u64 attribute(unsigned which, u64 address) {
    u64 alone = 0, in_list = 0;
    OK(cu.cuPointerGetAttribute(&alone, which, address));
    OK(cu.cuPointerGetAttributes(1, &which, (void *[]){&in_list}, address));
    REQUIRE(alone == in_list);
    return alone;
}

PROGRAM(queries) {
    enum { CONTEXT = 1, TYPE, POINTER, ID = 7, MANAGED, ORDINAL, START = 11, SIZE };
    size_t before, after, total, size;
    OK(cu.cuMemGetInfo(&before, &total));
    u64 large = buffer_of(1, 8 * WORDS), other = buffer(2), inside = large + 5 * BYTES + 12, base;
    OK(cu.cuMemGetInfo(&after, &total));
    REQUIRE(after < before && before <= total);
    churn();
    OK(cu.cuMemGetAddressRange(&base, &size, inside));
    REQUIRE(base == large && size == 8 * BYTES);
    REQUIRE(attribute(CONTEXT, inside) == context && attribute(TYPE, inside) == DEVICE);
    REQUIRE(attribute(POINTER, inside) == inside);
    REQUIRE(attribute(MANAGED, inside) == 0 && attribute(ORDINAL, inside) == 0);
    REQUIRE(attribute(START, inside) == large && attribute(SIZE, inside) == size);
    REQUIRE(attribute(ID, inside) == attribute(ID, large) && attribute(ID, other) != attribute(ID, large));
    REQUIRE(cu.cuPointerGetAttribute(&base, TYPE, (u64)&total) == INVALID_VALUE);
}

PROGRAM(bad_frees) {
    u64 kept = buffer(1), gone;
    OK(cu.cuMemAlloc(&gone, BYTES));
    churn();
    OK(cu.cuMemFree(0));
    OK(cu.cuMemFreeAsync(0, 0));
    REQUIRE(cu.cuMemFree((u64)&gone) == INVALID_VALUE);
    REQUIRE(cu.cuMemFree(kept + 4096) == INVALID_VALUE);
    OK(cu.cuMemFree(gone));
    REQUIRE(cu.cuMemFree(gone) == INVALID_VALUE);
    REQUIRE(cu.cuMemFreeAsync(gone, 0) == INVALID_VALUE);
    REQUIRE(cu.cuPointerGetAttribute(&(u64){0}, 2, gone) == INVALID_VALUE);
    REQUIRE(cu.cuMemAlloc(&gone, 0) == INVALID_VALUE);
    REQUIRE(cu.cuMemAlloc(&gone, (size_t)1 << 50) == OUT_OF_MEMORY);
    forgive();
    EXPECT(kept, WORDS, noise(1, i));
}

PROGRAM(own_mappings) {
    u64 memory, address, in = buffer(1), out = buffer(2);
    OK(cu.cuMemCreate(&memory, BYTES, &ON_DEVICE, 0));
    OK(cu.cuMemAddressReserve(&address, 2 * BYTES, 0, 0, 0));
    for (int n = 0; n < 2; n++) OK(cu.cuMemMap(address + n * BYTES, BYTES, 0, memory, 0));
    const unsigned read_and_write[] = {1, 0, 3};
    OK(cu.cuMemSetAccess(address, 2 * BYTES, read_and_write, 1));
    churn();
    LAUNCH("add", 0, address, in, 1);
    churn();
    LAUNCH("add", 0, out, address + BYTES, 1);
    EXPECT(out, WORDS, noise(1, i) + 2);
}
