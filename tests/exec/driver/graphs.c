/* Graphs. Their data leaves the device between building and launching, and between launches. */
#include "harness.h"

/* A node that runs `add`, with room for its arguments. */
typedef struct {
    u64 values[3];
    void *params[3];
    kernel_node node;
} add_node;

static const kernel_node *adding(add_node *room, u64 to, u64 from, u64 more) {
    *room = (add_node){{to, from, more},
                       {room->values, room->values + 1, room->values + 2},
                       {kernel("add"), {1, 1, 1}, {1, 1, 1}, .params = room->params}};
    return &room->node;
}

static copy_3d copying(u64 to, u64 from) {
    return (copy_3d){{.kind = DEVICE, .device = from}, {.kind = DEVICE, .device = to}, BYTES, 1, 1};
}

static u64 new_graph(void) {
    u64 graph;
    OK(cu.cuGraphCreate(&graph, 0));
    return graph;
}

static u64 capturing_stream(void) {
    u64 stream = new_stream();
    OK(cu.cuStreamBeginCapture(stream, 0));
    return stream;
}

static u64 captured(u64 stream) {
    u64 graph;
    OK(cu.cuStreamEndCapture(stream, &graph));
    return graph;
}

static u64 captured_add(u64 to, u64 from) {
    u64 stream = capturing_stream();
    LAUNCH("add", stream, to, from, 1);
    return captured(stream);
}

static u64 instantiate(u64 graph) {
    u64 exec;
    OK(cu.cuGraphInstantiateWithFlags(&exec, graph, 0));
    return exec;
}

static void run(u64 exec, u64 stream) {
    churn();
    OK(cu.cuGraphLaunch(exec, stream));
}

PROGRAM(graph_captured) {
    u64 all[4], out = pinned(5), side = new_stream();
    buffers(all, 4);
    churn();
    u64 stream = capturing_stream();
    LAUNCH("add", stream, all[0], all[0], 1);
    order(stream, side);
    OK(cu.cuMemcpyAsync(all[1], all[0], BYTES, side));
    OK(cu.cuMemsetD32Async(all[2], 9, WORDS / 2, stream));
    order(side, stream);
    LAUNCH("add", stream, all[3], all[1], 10);
    OK(cu.cuMemcpyAsync(out, all[3], BYTES, stream));
    u64 graph = captured(stream), exec = instantiate(graph);
    OK(cu.cuGraphDestroy(graph));
    EXPECT(all[0], WORDS, noise(0, i));
    run(exec, stream);
    run(exec, 0);
    OK(cu.cuGraphExecDestroy(exec));
    EXPECT(out, WORDS, noise(0, i) + 12);
    EXPECT(all[2], WORDS, i < WORDS / 2 ? 9 : noise(2, i));
}

/* Another stream goes on working, and so evicting, while one captures. */
PROGRAM(graph_beside_work) {
    u64 all[24], data = buffer(99), other = new_stream();
    buffers(all, 24);
    u64 stream = capturing_stream();
    LAUNCH("add", stream, data, data, 1);
    for (word n = 0; n < 24; n++) LAUNCH("add", other, all[n], all[n], 1);
    LAUNCH("add", stream, data, data, 1);
    run(instantiate(captured(stream)), stream);
    EXPECT(data, WORDS, noise(99, i) + 2);
    for (word n = 0; n < 24; n++) EXPECT(all[n], WORDS, noise(n, i) + 1);
}

/* Built by hand, and then pointed at other buffers. */
PROGRAM(graph_built) {
    u64 all[6], graph = new_graph(), set, copy, last;
    add_node room;
    buffers(all, 6);
    memset_node half = {all[0], 0, 9, sizeof(word), WORDS / 2, 1};
    copy_3d whole = copying(all[1], all[0]);
    churn();
    OK(cu.cuGraphAddMemsetNode(&set, graph, NULL, 0, &half, context));
    OK(cu.cuGraphAddMemcpyNode(&copy, graph, &set, 1, &whole, context));
    OK(cu.cuGraphAddKernelNode(&last, graph, &copy, 1, adding(&room, all[2], all[1], 1)));
    u64 exec = instantiate(graph);
    run(exec, 0);
    half.address = all[3], whole = copying(all[4], all[3]);
    OK(cu.cuGraphExecMemsetNodeSetParams(exec, set, &half, context));
    OK(cu.cuGraphExecMemcpyNodeSetParams(exec, copy, &whole, context));
    OK(cu.cuGraphExecKernelNodeSetParams(exec, last, adding(&room, all[5], all[4], 1)));
    run(exec, 0);
    for (word n = 0; n < 6; n += 3) EXPECT(all[n + 2], WORDS, i < WORDS / 2 ? 10 : noise(n, i) + 1);
}

PROGRAM(graph_updated) {
    u64 all[6], node, result[3];
    add_node room;
    buffers(all, 6);
    u64 graph = captured_add(all[0], all[1]), exec = instantiate(graph);
    OK(cu.cuGraphGetNodes(graph, &node, &(size_t){1}));
    /* Changing the graph does not change what was made from it. */
    OK(cu.cuGraphKernelNodeSetParams(node, adding(&room, all[2], all[3], 1)));
    run(exec, 0);
    run(instantiate(graph), 0);
    OK(cu.cuGraphExecUpdate(exec, captured_add(all[4], all[5]), result));
    run(exec, 0);
    for (word n = 0; n < 6; n += 2) EXPECT(all[n], WORDS, noise(n + 1, i) + 1);
}

PROGRAM(graph_children) {
    u64 all[3], middle = new_graph(), outer = new_graph(), child, last, clone;
    add_node room;
    buffers(all, 3);
    OK(cu.cuGraphAddChildGraphNode(&child, middle, NULL, 0, captured_add(all[1], all[0])));
    OK(cu.cuGraphAddChildGraphNode(&child, outer, NULL, 0, middle));
    OK(cu.cuGraphAddKernelNode(&last, outer, &child, 1, adding(&room, all[2], all[1], 1)));
    OK(cu.cuGraphClone(&clone, outer));
    run(instantiate(clone), 0);
    EXPECT(all[2], WORDS, noise(0, i) + 2);
}

/* One allocation lives within the graph, and the other outlives each launch. */
PROGRAM(graph_allocations) {
    u64 data = buffer(1), out = buffer(2), scratch, result, stream = capturing_stream();
    OK(cu.cuMemAllocAsync(&scratch, BYTES, stream));
    OK(cu.cuMemAllocAsync(&result, BYTES, stream));
    LAUNCH("add", stream, scratch, data, 1);
    LAUNCH("add", stream, data, scratch, 1);
    LAUNCH("add", stream, result, scratch, 10);
    OK(cu.cuMemFreeAsync(scratch, stream));
    u64 exec = instantiate(captured(stream));
    for (word round = 0; round < 2; round++) {
        run(exec, stream);
        LAUNCH("add", stream, out, result, 0);
        OK(cu.cuMemFreeAsync(result, stream));
        EXPECT(out, WORDS, noise(1, i) + 2 * round + 11);
    }
}

PROGRAM(graph_past_the_budget) {
    u64 all[32];
    buffers(all, 32);
    u64 stream = capturing_stream();
    for (word n = 1; n <= 32; n++) LAUNCH("add", stream, all[n % 32], all[n - 1], 1);
    u64 exec = instantiate(captured(stream));
    run(exec, stream);
    run(exec, stream);
    EXPECT(all[0], WORDS, noise(0, i) + 64);
}
