/* One thread of the torture program: its allocations, their shadow copies, and its operations.
 *
 * It orders its streams only where its own data needs that, and waits seldom, so whatever the pager
 * leaves unordered can race. It repeats each stretch of choices a few times, as a training loop does,
 * so that the pager plans ahead, and is then wrong. */
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "torture.h"

enum { STREAMS = 4, SLOTS = 40, LANDING_UNITS = 24, MOST_PINNED = 2, RELAXED_CAPTURE = 2 };

typedef struct {
    u64 address, *shadow;
    size_t words;
    int is_ordered, is_pinned;
    /* The stream of its last write, and a bit for each stream that has used it since. */
    unsigned writer, users;
} allocation;

typedef struct {
    allocation *of;
    u64 address, *shadow;
    size_t words;
} stretch;

static _Thread_local struct {
    /* The state of the choices, which repeat, and of the data, which does not. */
    u64 choices, data;
    /* The first is the legacy stream. Each has a word on the device for checksums. */
    u64 streams[STREAMS], sums[STREAMS];
    allocation slots[SLOTS];
    size_t slot_count, pinned;
    /* Pinned memory for copies, and what it must hold when they have ended. */
    u64 *landing, *expected;
    size_t landed;
    u64 done;
} my;

/* SplitMix64. */
static u64 next(u64 *state) {
    u64 x = *state += 0x9E3779B97F4A7C15;
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9;
    x = (x ^ x >> 27) * 0x94D049BB133111EB;
    return x ^ x >> 31;
}

static size_t below(size_t end) { return next(&my.choices) % end; }
static int one_in(size_t count) { return below(count) == 0; }
static size_t least(size_t a, size_t b) { return a < b ? a : b; }

static void compare(const u64 *found, const u64 *expected, size_t words) {
    if (!memcmp(found, expected, 8 * words)) return;
    size_t i = 0;
    while (found[i] == expected[i]) i++;
    check_driver();
    fail("by operation %lu, word %zu of %zu is %#lx, not %#lx", my.done, i, words, found[i], expected[i]);
}

static void settle(void) {
    for (int s = 0; s < STREAMS; s++) OK(cu.cuStreamSynchronize(my.streams[s]));
    compare(my.landing, my.expected, my.landed);
    check_driver();
    my.landed = 0;
}

/* Pinned memory that must come to hold these words. */
static u64 *landing_for(const u64 *words, size_t count) {
    if (my.landed + count > LANDING_UNITS * options.unit) settle();
    memcpy(my.expected + my.landed, words, 8 * count);
    memset(my.landing + my.landed, 0xEE, 8 * count);
    my.landed += count;
    return my.landing + my.landed - count;
}

static void order(u64 earlier, u64 later) {
    u64 event;
    OK(cu.cuEventCreate(&event, 2));
    OK(cu.cuEventRecord(event, earlier));
    OK(cu.cuStreamWaitEvent(later, event, 0));
    OK(cu.cuEventDestroy(event));
}

static void before_read(allocation *a, unsigned s) {
    if (!(a->users >> s & 1)) order(my.streams[a->writer], my.streams[s]);
    a->users |= 1u << s;
}

static void before_write(allocation *a, unsigned s) {
    for (unsigned other = 0; other < STREAMS; other++)
        if (other != s && a->users >> other & 1) order(my.streams[other], my.streams[s]);
    a->writer = s, a->users = 1u << s;
}

static stretch at(allocation *a, size_t start, size_t words) {
    return (stretch){a, a->address + 8 * start, a->shadow + start, words};
}

/* Often all of it. */
static stretch part_of(allocation *a, size_t most) {
    size_t words = least(a->words, most);
    if (one_in(2)) words = 1 + below(one_in(2) ? words : least(words, options.unit / 4));
    return at(a, below(a->words - words + 1), words);
}

/* The words pack well, by half or not at all. */
static void upload(stretch to, unsigned s) {
    static const u64 masks[] = {0xff, 0xff, 0xffff, 0xffffffff, UINT64_MAX};
    u64 first = next(&my.data), mask = masks[below(5)];
    for (size_t i = 0; i < to.words; i++) to.shadow[i] = first ^ (next(&my.data) & mask);
    u64 from = (u64)to.shadow;
    if (to.words <= 8 * options.unit && !one_in(4))
        from = (u64)memcpy(landing_for(to.shadow, to.words), to.shadow, 8 * to.words);
    OK(cu.cuMemcpyHtoDAsync(to.address, from, 8 * to.words, my.streams[s]));
}

static void fill(stretch to, unsigned s) {
    uint32_t half = next(&my.data);
    for (size_t i = 0; i < to.words; i++) to.shadow[i] = (u64)half << 32 | half;
    OK(cu.cuMemsetD32Async(to.address, half, 2 * to.words, my.streams[s]));
}

static void add(stretch to, stretch from, unsigned s) {
    u64 amount = next(&my.data);
    for (size_t i = 0; i < from.words; i++) to.shadow[i] = from.shadow[i] + amount;
    launch(ADD, my.streams[s], to.address, from.address, from.words, amount);
}

static void add_in_graph(stretch to, stretch from, unsigned s) {
    u64 graph, ready;
    OK(cu.cuStreamBeginCapture(my.streams[s], RELAXED_CAPTURE));
    add(to, from, s);
    add(to, to, s);
    OK(cu.cuStreamEndCapture(my.streams[s], &graph));
    OK(cu.cuGraphInstantiateWithFlags(&ready, graph, 0));
    OK(cu.cuGraphLaunch(ready, my.streams[s]));
    OK(cu.cuGraphExecDestroy(ready));
    OK(cu.cuGraphDestroy(graph));
}

static void download(stretch from, unsigned s) {
    u64 *to = landing_for(from.shadow, from.words);
    OK(cu.cuMemcpyDtoHAsync((u64)to, from.address, 8 * from.words, my.streams[s]));
}

static void download_now(stretch from) {
    u64 *found = malloc(8 * from.words);
    before_read(from.of, 0);
    OK(cu.cuMemcpyDtoH((u64)found, from.address, 8 * from.words));
    compare(found, from.shadow, from.words);
    free(found);
}

static void sum(stretch from, unsigned s) {
    u64 expected = checksum(from.shadow, from.words);
    launch(CHECKSUM, my.streams[s], my.sums[s], from.address, from.words, 0);
    download((stretch){NULL, my.sums[s], &expected, 1}, s);
}

/* A plain free comes after all earlier work, with no help from the program. */
static void release(allocation *a, unsigned s) {
    if (a->is_ordered) before_write(a, s);
    int code = a->is_ordered ? cu.cuMemFreeAsync(a->address, my.streams[s]) : cu.cuMemFree(a->address);
    /* One that fails may have freed the memory, so it is not made again. */
    if (code && !options.retry) fail("a free gave %d", code);
    my.pinned -= a->is_pinned;
    free(a->shadow);
    *a = (allocation){0};
}

/* From a few words to more than half of the budget. A low host limit may refuse it. */
static void allocate(allocation *a, unsigned s) {
    size_t kind = below(40), unit = options.unit;
    size_t words = 1 + below(kind < 4 ? unit / 16 : kind < 10 ? unit : kind < 39 ? 8 * unit : 48 * unit);
    if (one_in(4)) words = (words + unit - 1) / unit * unit;
    int is_ordered = !one_in(4), code, tries = 1 + options.retry;
    u64 address;
    do code = is_ordered ? cu.cuMemAllocAsync(&address, 8 * words, my.streams[s]) : cu.cuMemAlloc(&address, 8 * words);
    while (code && --tries);
    if (code == OUT_OF_MEMORY) return;
    if (code) fail("an allocation gave %d", code);
    *a = (allocation){address, malloc(8 * words), words, is_ordered, .writer = s, .users = 1u << s};
    (one_in(2) ? upload : fill)(at(a, 0, words), s);
}

/* The pager keeps an allocation on the device once a stream has written a value there. */
static void write_value(allocation *a, unsigned s) {
    uint32_t value = next(&my.data);
    my.pinned += !a->is_pinned, a->is_pinned = 1;
    memcpy(a->shadow, &value, sizeof value);
    OK(cu.cuStreamWriteValue32(my.streams[s], a->address, value, 0));
    /* Its frame may then go to another page, while a kernel that had no lease is still to run. */
    if (one_in(2)) sum(at(a, 0, a->words), s), release(a, s);
}

static void replace_stream(unsigned s) {
    u64 old = my.streams[s];
    OK(cu.cuStreamCreate(&my.streams[s], 1));
    order(old, my.streams[s]);
    OK(cu.cuStreamDestroy(old));
}

/* Writes `a` from another allocation, which is mostly one of the same stream. */
static void combine(allocation *a, unsigned s) {
    size_t other = below(my.slot_count);
    allocation *source = &my.slots[one_in(8) ? other : other / STREAMS * STREAMS + s];
    if (source == a || !source->words) return fill(part_of(a, SIZE_MAX), s);
    stretch from = part_of(source, a->words), to = at(a, below(a->words - from.words + 1), from.words);
    before_read(source, s);
    if (one_in(3)) {
        memcpy(to.shadow, from.shadow, 8 * from.words);
        OK(cu.cuMemcpyDtoDAsync(to.address, from.address, 8 * from.words, my.streams[s]));
    } else {
        /* A call that fails ends a capture. */
        (one_in(60) && s && !options.retry ? add_in_graph : add)(to, from, s);
    }
}

static void operate(void) {
    size_t slot = below(my.slot_count), choice = below(100);
    allocation *a = &my.slots[slot];
    unsigned s = one_in(12) ? below(STREAMS) : slot % STREAMS;
    if (one_in(4)) launch(DELAY, my.streams[s], 0, 0, 0, below(3000));
    if (!a->words || choice < 12) {
        if (a->words) release(a, s);
        if (!one_in(4)) allocate(a, s);
        return;
    }
    (choice < 70 ? before_write : before_read)(a, s);
    stretch part = part_of(a, SIZE_MAX);
    if (choice < 40) combine(a, s);
    /* A launch that reports a failure may have run, so only what can be repeated is. */
    else if (choice < 52 && !options.retry) add(part, part, s);
    else if (choice < 62) upload(part, s);
    else if (choice < 68) fill(part, s);
    else if (choice < 70) a->words <= 4 * options.unit && my.pinned < MOST_PINNED ? write_value(a, s) : fill(part, s);
    else if (choice < 88) sum(part, s);
    else if (choice < 98) download(part_of(a, 4 * options.unit), s);
    else if (choice < 99 && s) replace_stream(s);
    else download_now(part);
}

u64 work(u64 seed) {
    u64 steps = seed, landing, operations = options.operations / options.threads;
    my.data = ~seed;
    my.slot_count = (SLOTS / options.threads + STREAMS - 1) / STREAMS * STREAMS;
    OK(cu.cuMemHostAlloc(&landing, 8 * LANDING_UNITS * options.unit, 2));
    my.landing = (u64 *)landing, my.expected = malloc(8 * LANDING_UNITS * options.unit);
    for (int s = 0; s < STREAMS; s++) {
        if (s) OK(cu.cuStreamCreate(&my.streams[s], 1));
        OK(cu.cuMemAlloc(&my.sums[s], 8));
    }
    time_t end = time(NULL) + options.seconds;
    while (my.done < operations && (!options.seconds || time(NULL) < end)) {
        u64 step = next(&steps), length = 20 + next(&steps) % 200, repeats = 1 + next(&steps) % 6;
        for (u64 n = 0; n < length * repeats && my.done < operations; n++, my.done++) {
            my.choices = next(&steps) % 50 ? step + n % length : next(&steps);
            operate();
        }
    }
    settle();
    for (allocation *a = my.slots; a < my.slots + my.slot_count; a++)
        if (a->words) download_now(at(a, 0, a->words)), release(a, 0);
    return my.done;
}
