/* Memory that a kernel reaches by another way than a pointer among its arguments. Each route is
 * taken twice, to different buffers. */
#include "harness.h"

static void store_by_copy(u64 at, table value) { OK(cu.cuMemcpyHtoD(at, (u64)&value, sizeof value)); }
static void store_by_cpu(u64 at, table value) { *(table *)at = value; }
static void store_by_kernel(u64 at, table value) { LAUNCH("write_table", 0, at, value.to, value.from); }

/* Stores a table at `at`, where `function` will find it by way of its argument. */
static void check_route(void (*store)(u64, table), u64 at, u64 function, u64 argument) {
    u64 all[4];
    buffers(all, 4);
    for (word n = 0; n < 4; n += 2) {
        store(at, (table){all[n], all[n + 1]});
        churn();
        launch(function, 0, (u64[4]){argument});
        churn();
        EXPECT(all[n], WORDS, noise(n + 1, i) + 1);
    }
}

PROGRAM(table_copied) {
    u64 small = buffer_of(0, 4), large = buffer(0) + 1024;
    check_route(store_by_copy, small, kernel("follow_copied"), small);
    check_route(store_by_copy, large, kernel("follow_copied"), large);
}

PROGRAM(table_of_tables) {
    u64 inner = buffer_of(0, 4), outer = buffer_of(0, 2);
    OK(cu.cuMemcpyHtoD(outer, (u64)&inner, sizeof inner));
    check_route(store_by_copy, inner, kernel("follow_nested"), outer);
}

PROGRAM(table_in_variable) {
    u64 variable, library, function;
    OK(cu.cuModuleGetGlobal(&variable, NULL, module, "table_variable"));
    check_route(store_by_copy, variable, kernel("follow_variable"), 0);
    OK(cu.cuLibraryLoadData(&library, "", 0, 0, 0, 0, 0, 0));
    OK(cu.cuLibraryGetKernel(&function, library, "follow_variable"));
    OK(cu.cuLibraryGetGlobal(&variable, NULL, library, "table_variable"));
    check_route(store_by_copy, variable, function, 0);
}

PROGRAM(table_pinned) {
    u64 allocated = pinned(0), registered = pageable(0);
    check_route(store_by_cpu, allocated, kernel("follow_pinned"), allocated);
    OK(cu.cuMemHostRegister((void *)registered, BYTES, 2));
    check_route(store_by_cpu, registered + 1600, kernel("follow_registered"), registered + 1600);
}

PROGRAM(table_written) {
    u64 at = buffer_of(0, 4);
    check_route(store_by_kernel, at, kernel("follow_written"), at);
}

/* The kernel has no table at first, and then one that names only what its arguments name. */
PROGRAM(table_written_later) {
    u64 at = buffer_of(0, 4), all[3];
    buffers(all, 3);
    churn();
    LAUNCH("follow_optional", 0, all[0], 0);
    LAUNCH("write_table", 0, at, all[0], all[0]);
    LAUNCH("follow_optional", 0, all[0], at);
    LAUNCH("write_table", 0, at, all[1], all[2]);
    churn();
    LAUNCH("follow_optional", 0, all[0], at);
    EXPECT(all[0], WORDS, noise(0, i) + 1);
    EXPECT(all[1], WORDS, noise(2, i) + 1);
}

/* The second is made while its memory is off the device, and the third is found in a list. */
PROGRAM(textures) {
    enum { LINEAR = 2, PITCHED = 3, UNSIGNED_32 = 3 };
    u64 all[4], list = buffer_of(0, 2), textures[3];
    const unsigned sampling[26] = {0};
    buffers(all, 4);
    const resource over[] = {
        {LINEAR, all[0], UNSIGNED_32, 1, .sizes = {BYTES}},
        {PITCHED, all[1], UNSIGNED_32, 1, .sizes = {WIDTH, HEIGHT, ROW}},
        {LINEAR, all[2], UNSIGNED_32, 1, .sizes = {BYTES}},
    };
    for (word n = 0; n < 3; n++) {
        OK(cu.cuTexObjectCreate(&textures[n], &over[n], sampling, NULL));
        OK(cu.cuMemcpyHtoD(list, (u64)&textures[n], sizeof(u64)));
        churn();
        LAUNCH(n < 2 ? "read_texture" : "read_listed_texture", 0, all[3], n < 2 ? textures[n] : list);
        EXPECT(all[3], WORDS, noise(n, i));
    }
    for (word n = 0; n < 3; n++) OK(cu.cuTexObjectDestroy(textures[n]));
}

PROGRAM(tensor_maps) {
    const u64 size[] = {WIDTH, HEIGHT}, pitch = ROW;
    const unsigned box[] = {32, 32}, steps[] = {1, 1};
    u64 all[3], stored = buffer_of(0, sizeof(tensor_map) / sizeof(word));
    tensor_map map;
    void *params[] = {&all[2], &map};
    buffers(all, 3);
    OK(cu.cuTensorMapEncodeTiled(&map, 2, 2, all[0], size, &pitch, box, steps, 0, 0, 0, 0));
    churn();
    OK(cu.cuLaunchKernel(kernel("read_map"), 1, 1, 1, 1, 1, 1, 0, 0, params, NULL));
    EXPECT(all[2], WORDS, noise(0, i));
    OK(cu.cuTensorMapReplaceAddress(&map, all[1]));
    OK(cu.cuMemcpyHtoD(stored, (u64)&map, sizeof map));
    churn();
    LAUNCH("read_stored_map", 0, all[2], stored);
    EXPECT(all[2], WORDS, noise(1, i));
}

/* No scan can find these two pointers. A pager must give the right words or stop the program. */
PROGRAM(stray_first) {
    u64 to = buffer(1), from = buffer(2);
    churn();
    LAUNCH("follow_disguised", 0, to, from ^ DISGUISE);
    EXPECT(to, WORDS, noise(2, i) + 1);
}

PROGRAM(stray_later) {
    u64 to = buffer(1), from = buffer(2);
    for (int n = 0; n < 3; n++) {
        churn();
        LAUNCH("follow_disguised", 0, to, n < 2 ? 0 : from ^ DISGUISE);
    }
    EXPECT(to, WORDS, noise(2, i) + 1);
}
