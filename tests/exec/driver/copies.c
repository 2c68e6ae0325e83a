/* Every form of copy and memset, on data that has left the device. Each covers only a part of its
 * target, whose other bytes must survive. */
#include "harness.h"

/* A stretch of the words; a box within them, seen as slices; and the box's first slice. */
enum { START = 1001, LENGTH = WORDS - 5000, AT = START * sizeof(word), SIZE = LENGTH * sizeof(word) };
enum { SLICE = 16, LEFT = 3, TOP = 2, FRONT = 1, WIDE = 900, HIGH = 13, DEEP = 2 };
enum { CORNER = (FRONT * SLICE + TOP) * ROW + LEFT * sizeof(word) };

static int in_stretch(size_t i) { return i - START < LENGTH; }
static int in_rectangle(size_t i) { return i % WIDTH - LEFT < WIDE && i / WIDTH - CORNER / ROW < HIGH; }
static int in_box(size_t i) {
    return i % WIDTH - LEFT < WIDE && i / WIDTH % SLICE - TOP < HIGH && i / WIDTH / SLICE - FRONT < DEEP;
}

/* The ends of some copies, and a stream. Sources hold noise 1 and targets noise 2. */
typedef struct {
    u64 to[12], from[12], stream;
} ends;

static ends prepare(int count, u64 (*target)(word), u64 (*source)(word)) {
    ends all = {.stream = new_stream()};
    for (int n = 0; n < count; n++) all.to[n] = target(2), all.from[n] = source(1);
    churn();
    return all;
}

static void check(const ends *all, int (*covered)(size_t)) {
    churn();
    for (int n = 0; n < 12 && all->to[n]; n++) EXPECT(all->to[n], WORDS, noise(covered(i) ? 1 : 2, i));
}

/* Device memory is at one end or both. */
static const struct {
    u64 (*target)(word), (*source)(word);
    unsigned to, from;
} ways[] = {
    {buffer, buffer, DEVICE, DEVICE}, {buffer, pinned, DEVICE, HOST}, {buffer, pageable, DEVICE, HOST},
    {pinned, buffer, HOST, DEVICE},   {pageable, buffer, HOST, DEVICE},
};
#define EACH_WAY for (size_t w = 0; w < sizeof ways / sizeof *ways; w++)

PROGRAM(copies) {
    EACH_WAY {
        ends e = prepare(5, ways[w].target, ways[w].source);
        int up = ways[w].from == HOST, down = ways[w].to == HOST;
        OK(cu.cuMemcpy(e.to[0] + AT, e.from[0] + AT, SIZE));
        OK(cu.cuMemcpyAsync(e.to[1] + AT, e.from[1] + AT, SIZE, e.stream));
        OK((up ? cu.cuMemcpyHtoD : down ? cu.cuMemcpyDtoH : cu.cuMemcpyDtoD)(e.to[2] + AT, e.from[2] + AT, SIZE));
        OK((up ? cu.cuMemcpyHtoDAsync : down ? cu.cuMemcpyDtoHAsync : cu.cuMemcpyDtoDAsync)(
            e.to[3] + AT, e.from[3] + AT, SIZE, 0));
        u64 to[] = {e.to[4] + AT, e.to[4] + AT + 400}, from[] = {e.from[4] + AT, e.from[4] + AT + 400};
        size_t sizes[] = {400, SIZE - 400}, first = 0;
        unsigned in_stream_order[6] = {1};
        OK(cu.cuMemcpyBatchAsync(to, from, sizes, 2, in_stream_order, &first, 1, e.stream));
        check(&e, in_stretch);
    }
}

/* The one device is its own peer. */
PROGRAM(copies_peer) {
    ends e = prepare(2, buffer, buffer);
    OK(cu.cuMemcpyPeer(e.to[0] + AT, context, e.from[0] + AT, context, SIZE));
    OK(cu.cuMemcpyPeerAsync(e.to[1] + AT, context, e.from[1] + AT, context, SIZE, e.stream));
    check(&e, in_stretch);
}

static end_2d flat(unsigned kind, u64 address) {
    return (end_2d){LEFT * sizeof(word), CORNER / ROW, kind, kind == HOST ? address : 0,
                    kind == HOST ? 0 : address, .pitch = ROW};
}

static end_3d deep(unsigned kind, u64 address) {
    return (end_3d){LEFT * sizeof(word), TOP, FRONT, 0, kind, kind == HOST ? address : 0,
                    kind == HOST ? 0 : address, .pitch = ROW, .height = SLICE};
}

PROGRAM(copies_2d) {
    EACH_WAY {
        ends e = prepare(3, ways[w].target, ways[w].source);
        copy_2d copy[3];
        for (int n = 0; n < 3; n++)
            copy[n] = (copy_2d){flat(n ? ways[w].from : UNIFIED, e.from[n]),
                                flat(n ? ways[w].to : UNIFIED, e.to[n]), WIDE * sizeof(word), HIGH};
        OK(cu.cuMemcpy2D(&copy[0]));
        OK(cu.cuMemcpy2DUnaligned(&copy[1]));
        OK(cu.cuMemcpy2DAsync(&copy[2], e.stream));
        check(&e, in_rectangle);
    }
}

PROGRAM(copies_3d) {
    EACH_WAY {
        ends e = prepare(2, ways[w].target, ways[w].source);
        copy_3d copy[2];
        for (int n = 0; n < 2; n++)
            copy[n] = (copy_3d){deep(ways[w].from, e.from[n]), deep(ways[w].to, e.to[n]),
                                WIDE * sizeof(word), HIGH, DEEP};
        OK(cu.cuMemcpy3D(&copy[0]));
        OK(cu.cuMemcpy3DAsync(&copy[1], e.stream));
        check(&e, in_box);
    }
}

PROGRAM(memsets) {
    const word values[] = {0x07070707, 0x01020102, 0x01020304};
    u64 all[13], stream = new_stream();
    buffers(all, 13);
    churn();
    OK(cu.cuMemsetD8(all[0] + AT, 7, SIZE));
    OK(cu.cuMemsetD16(all[1] + AT, 0x0102, 2 * LENGTH));
    OK(cu.cuMemsetD32(all[2] + AT, values[2], LENGTH));
    OK(cu.cuMemsetD8Async(all[3] + AT, 7, SIZE, stream));
    OK(cu.cuMemsetD16Async(all[4] + AT, 0x0102, 2 * LENGTH, stream));
    OK(cu.cuMemsetD32Async(all[5] + AT, values[2], LENGTH, 0));
    OK(cu.cuMemsetD2D8(all[6] + CORNER, ROW, 7, 4 * WIDE, HIGH));
    OK(cu.cuMemsetD2D16(all[7] + CORNER, ROW, 0x0102, 2 * WIDE, HIGH));
    OK(cu.cuMemsetD2D32(all[8] + CORNER, ROW, values[2], WIDE, HIGH));
    OK(cu.cuMemsetD2D8Async(all[9] + CORNER, ROW, 7, 4 * WIDE, HIGH, stream));
    OK(cu.cuMemsetD2D16Async(all[10] + CORNER, ROW, 0x0102, 2 * WIDE, HIGH, stream));
    OK(cu.cuMemsetD2D32Async(all[11] + CORNER, ROW, values[2], WIDE, HIGH, 0));
    OK(cu.cuStreamWriteValue32(stream, all[12] + AT, 77, 0));
    churn();
    for (word n = 0; n < 12; n++)
        EXPECT(all[n], WORDS, (n < 6 ? in_stretch : in_rectangle)(i) ? values[n % 3] : noise(n, i));
    EXPECT(all[12], WORDS, i == START ? 77 : noise(12, i));
}
