/* Other contexts and devices, and memory that is shared or waited on. */
#include "harness.h"

/* Adds 1 to 24 new buffers in the current context, on a stream of its own and on the default one. */
static void work_here(u64 *all) {
    u64 own, fill, add, stream = new_stream();
    OK(cu.cuModuleLoadData(&own, ""));
    OK(cu.cuModuleGetFunction(&fill, own, "fill"));
    OK(cu.cuModuleGetFunction(&add, own, "add"));
    for (word n = 0; n < 24; n++) {
        OK(cu.cuMemAlloc(&all[n], BYTES));
        launch(fill, n % 2 ? stream : 0, (u64[4]){all[n], WORDS, n});
    }
    for (word n = 0; n < 24; n++) launch(add, n % 2 ? stream : 0, (u64[4]){all[n], all[n], 1});
    for (word n = 0; n < 24; n++) EXPECT(all[n], WORDS, noise(n, i) + 1);
}

/* Destroying a context frees its memory, streams and events. */
PROGRAM(created_context) {
    u64 kept = buffer(1), all[24], created, type;
    for (int round = 0; round < 2; round++) {
        OK(cu.cuCtxCreate(&created, NULL, 0, 0));
        work_here(all);
        OK(cu.cuCtxDestroy(created));
        REQUIRE(cu.cuPointerGetAttribute(&type, 2, all[0]) == INVALID_VALUE);
        churn();
        LAUNCH("add", 0, kept, kept, 1);
    }
    EXPECT(kept, WORDS, noise(1, i) + 2);
}

PROGRAM(reset_and_go_on) {
    u64 all[24], type;
    for (int round = 0; round < 2; round++) {
        work_here(all);
        OK(cu.cuDevicePrimaryCtxReset(0));
        OK(cu.cuDevicePrimaryCtxRetain(&context, 0));
        OK(cu.cuCtxSetCurrent(context));
        REQUIRE(cu.cuPointerGetAttribute(&type, 2, all[0]) == INVALID_VALUE);
        start_again();
        churn();
    }
}

PROGRAM(second_device) {
    u64 there[24], in = buffer(50), out = buffer(51), second, stream;
    OK(cu.cuDevicePrimaryCtxRetain(&second, 1));
    churn();
    OK(cu.cuCtxSetCurrent(second));
    work_here(there);
    stream = new_stream();
    OK(cu.cuMemcpyPeerAsync(there[0], second, in, context, BYTES, stream));
    OK(cu.cuMemcpyPeerAsync(out, context, there[1], second, BYTES, stream));
    EXPECT(there[0], WORDS, noise(50, i));
    for (word n = 0; n < 24; n++) OK(cu.cuMemFree(there[n]));
    OK(cu.cuCtxSetCurrent(context));
    churn();
    EXPECT(out, WORDS, noise(1, i) + 1);
}

/* A pager may refuse to share its memory, if it says so and the memory stays usable. */
PROGRAM(ipc) {
    u64 shared = buffer(1), handle[8];
    churn();
    int code = cu.cuIpcGetMemHandle(handle, shared);
    REQUIRE(code == 0 || code == NOT_SUPPORTED);
    EXPECT(shared, WORDS, noise(1, i));
}

/* The wait is queued before the write, so a pager that orders the write after it hangs. */
PROGRAM(awaited_value) {
    enum { EQUAL = 1 };
    u64 flags[] = {buffer_of(0, 1), buffer(0) + 4096, pinned(0)}, all[3];
    u64 waiter = new_stream(), writer = new_stream();
    buffers(all, 3);
    for (word n = 0; n < 3; n++) {
        u64 spare;
        OK(cu.cuMemAlloc(&spare, BYTES));
        churn();
        LAUNCH("add", waiter, all[2], all[2], 1);
        LAUNCH("add", writer, all[1], all[0], n);
        /* The writer must come after this free, and still not after the wait. */
        OK(cu.cuMemFree(spare));
        OK(cu.cuStreamWaitValue32(waiter, flags[n], 77, EQUAL));
        OK(cu.cuStreamWriteValue32(writer, flags[n], 77, 0));
        LAUNCH("add", waiter, all[0], all[1], 1);
    }
    EXPECT(all[0], WORDS, noise(0, i) + 6);
    EXPECT(all[2], WORDS, noise(2, i) + 3);
}
