// Leases by index and gathers, on a table of twice the budget whose row r holds the byte r % 251.

#include "check.h"

#define ROW ((size_t)1000)
#define ROWS (2 * BUDGET / ROW)
#define HEADER 24

int main(void) {
    um_manager *manager = manager_on(NULL, 0);
    void *stream = new_stream(0), *address;
    um_buffer *table, *out;
    um_lease *lease;
    OK(um_alloc(manager, HEADER + ROWS * ROW + 7, &table));
    OK(um_alloc(manager, 4 * ROW, &out));
    unsigned char bytes[4 * ROW];
    for (size_t row = 0; row < ROWS; row++) OK(um_write(table, HEADER + row * ROW, ROW, memset(bytes, row % 251, ROW)));

    int64_t indices[] = {ROWS - 1, 3, 900, 3};
    um_rows rows = {.size = sizeof rows, .buffer = table, .offset = HEADER, .row_bytes = ROW,
                    .indices = indices, .count = 4};
    OK(um_lease_rows(&rows, UM_WRITE, 0, stream, &lease, &address));
    device_fill((char *)address + 900 * ROW, 255, ROW, stream);
    OK(um_lease_end(lease));
    CHECK(stats_of(table).bytes_to_device <= 3 * PAGE);

    um_range range = range_of(out, 0, 4 * ROW, UM_OVERWRITE);
    OK(um_lease_begin(&range, 1, 0, stream, &lease));
    OK(um_gather(&rows, range.address, 0, stream));
    OK(um_lease_end(lease));
    OK(um_read_rows(&rows, bytes));
    int expected[] = {(ROWS - 1) % 251, 3, 255, 3};
    for (size_t at = 0; at < 4; at++) {
        CHECK(holds(out, at * ROW, ROW, expected[at]));
        CHECK(bytes[at * ROW] == expected[at] && bytes[at * ROW + ROW - 1] == expected[at]);
    }

    FAILS(um_lease_rows(&rows, UM_OVERWRITE, 0, stream, &lease, &address), INVALID_INPUT, "UM_WRITE");
    FAILS(um_gather(&rows, NULL, 0, stream), INVALID_INPUT, "`to`");
    indices[2] = -1;
    FAILS(um_read_rows(&rows, bytes), OUT_OF_BOUNDS, "no row -1");
    indices[2] = ROWS;
    FAILS(um_lease_rows(&rows, UM_READ, 0, stream, &lease, &address), OUT_OF_BOUNDS, "index 2");
    CHECK(!lease && !address);
    rows.indices = NULL;
    FAILS(um_read_rows(&rows, bytes), INVALID_INPUT, "`indices`");
    rows.count = 0;
    OK(um_gather(&rows, NULL, 0, stream));
    rows.row_bytes = 0;
    FAILS(um_read_rows(&rows, bytes), INVALID_INPUT, "0 bytes");

    OK(um_free(table));
    OK(um_free(out));
    OK(um_manager_destroy(manager));
    end_stream(stream, 0);
    check_driver(1);
}
