// Spilling, and a writable file, each with more data than the budget and the host limit hold.

#include "check.h"

#define PAGES (4 * BUDGET / PAGE)

int main(void) {
    um_options options = {.size = sizeof options, .budget = BUDGET, .page_size = PAGE,
                          .host_limit = 8 * PAGE, .spill_dir = "absent"};
    um_manager *manager;
    FAILS(um_manager_create(&options, &manager), INVALID_INPUT, "absent");
    options.spill_dir = ".";
    OK(um_manager_create(&options, &manager));

    um_buffer *buffers[2];
    OK(um_alloc(manager, PAGES * PAGE, &buffers[0]));
    OK(um_create_file(manager, "result", PAGES * PAGE, &buffers[1]));
    void *stream = new_stream(0);
    for (size_t at = 0; at < 2 * PAGES; at++) {
        um_range range = range_of(buffers[at / PAGES], at % PAGES * PAGE, PAGE, UM_OVERWRITE);
        um_lease *lease;
        OK(um_lease_begin(&range, 1, 0, stream, &lease));
        device_fill(range.address, at % PAGES + 1, PAGE, stream);
        OK(um_lease_end(lease));
    }
    OK(um_flush(buffers[1], 0, PAGES * PAGE));
    FILE *file = fopen("result", "rb");
    for (size_t page = 0; page < PAGES; page++) {
        CHECK(holds(buffers[0], page * PAGE, PAGE, page + 1));
        CHECK(fseek(file, page * PAGE + 9, SEEK_SET) == 0 && fgetc(file) == (int)page + 1);
    }
    um_stats stats = {.size = sizeof stats};
    OK(um_manager_stats(manager, &stats));
    CHECK(stats.bytes_to_disk > PAGES * PAGE && stats.bytes_from_disk > 0 && stats.host_wait_ns > 0);
    CHECK(stats.host_bytes <= 8 * PAGE);

    um_buffer *again;
    FAILS(um_map_file_writable(manager, "result", 9, 1, &again), CONFLICT, "in use");
    FAILS(um_create_file(manager, NULL, 1, &again), INVALID_INPUT, "null");
    OK(um_free(buffers[1]));
    OK(um_map_file_writable(manager, "result", 9, 1, &again));
    OK(um_write(again, 0, 1, "x"));
    OK(um_free(again));
    CHECK((file = freopen("result", "rb", file)) && fseek(file, 9, SEEK_SET) == 0);
    CHECK(fgetc(file) == 'x' && fgetc(file) == 1);
    return 0;
}
