// Sums a buffer of four times the budget, a chunk at a time, on the simulator.
//
//   cargo build --release -p libum
//   cc examples/sweep.c -I um-ffi/include -L target/release -lum -o sweep
//   LD_LIBRARY_PATH=target/release ./sweep

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "um.h"

enum { BUDGET = 4 << 20, BYTES = 4 * BUDGET, CHUNK = 256 << 10, PASSES = 3 };

static void check(um_status status) {
    if (status != UM_OK) {
        fprintf(stderr, "%s\n", um_last_error());
        exit(1);
    }
}

// On the simulator, the thread that holds a lease stands for the device. On a GPU this would be a
// kernel, launched on the stream that the lease was taken for.
static uint64_t sum(const uint32_t *words, size_t count) {
    uint64_t total = 0;
    for (size_t i = 0; i < count; i++) total += words[i];
    return total;
}

int main(void) {
    um_options options = {.size = sizeof options, .backend = "sim", .budget = BUDGET};
    um_manager *manager;
    um_buffer *buffer;
    check(um_manager_create(&options, &manager));
    check(um_alloc(manager, BYTES, &buffer));

    um_view *view;
    void *data;
    check(um_view_begin(buffer, 0, BYTES, UM_OVERWRITE, &view, &data));
    for (uint32_t i = 0; i < BYTES / 4; i++) ((uint32_t *)data)[i] = i;
    check(um_view_end(view));

    for (int pass = 1; pass <= PASSES; pass++) {
        uint64_t total = 0;
        for (size_t offset = 0; offset < BYTES; offset += CHUNK) {
            um_range range = {.size = sizeof range, .buffer = buffer, .offset = offset,
                              .bytes = CHUNK, .access = UM_READ};
            um_lease *lease;
            check(um_lease_begin(&range, 1, 0, NULL, &lease));
            total += sum(range.address, CHUNK / 4);
            check(um_lease_end(lease));
        }
        um_stats stats = {.size = sizeof stats};
        check(um_manager_stats(manager, &stats));
        printf("pass %d: sum %" PRIu64 ", %" PRIu64 " KiB copied in so far, peak %" PRIu64 " KiB\n",
               pass, total, stats.bytes_to_device >> 10, stats.peak_resident_bytes >> 10);
    }

    check(um_free(buffer));
    check(um_manager_destroy(manager));
    return 0;
}
