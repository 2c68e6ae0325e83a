// A program of release 0.2 that uses what that release added, on the simulator. It is frozen: it must
// work with every later library, whether it is compiled with that library's header or with ours.

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <um.h>

#define PAGE ((size_t)64 << 10)
#define BUDGET (16 * PAGE)
#define ROWS 64
#define HEADER 24

#define CHECK(claim) check(!!(claim), #claim, __LINE__)
#define OK(call) CHECK((call) == UM_OK)

static void check(int holds, const char *claim, int line) {
    if (!holds) {
        fprintf(stderr, "line %d: %s\nlast error: %s\n", line, claim, um_last_error());
        exit(1);
    }
}

static um_options small(void) {
    um_options options = {.size = sizeof options, .backend = "sim", .budget = BUDGET, .page_size = PAGE};
    return options;
}

static um_stats stats_of(um_manager *manager) {
    um_stats stats = {.size = sizeof stats};
    OK(um_manager_stats(manager, &stats));
    return stats;
}

// Sets each byte of row r, which is a page, to r + 1. On the simulator this thread is the device.
static void number_rows(um_buffer *table) {
    for (size_t row = 0; row < ROWS; row++) {
        um_range range = {.size = sizeof range, .buffer = table, .offset = row * PAGE, .bytes = PAGE,
                          .access = UM_OVERWRITE};
        um_lease *lease;
        OK(um_lease_begin(&range, 1, 0, NULL, &lease));
        memset(range.address, (int)row + 1, PAGE);
        OK(um_lease_end(lease));
    }
}

static void check_rows(um_buffer *table) {
    static unsigned char bytes[PAGE];
    for (size_t row = 0; row < ROWS; row++) {
        OK(um_read(table, row * PAGE, PAGE, bytes));
        for (size_t at = 0; at < PAGE; at++) CHECK(bytes[at] == row + 1);
    }
}

static int byte_of(const char *path, size_t offset) {
    FILE *file = fopen(path, "rb");
    CHECK(file && fseek(file, (long)offset, SEEK_SET) == 0);
    int byte = fgetc(file);
    fclose(file);
    return byte;
}

static void rows_by_index(void) {
    um_options options = small();
    um_manager *manager;
    um_buffer *table, *out;
    um_lease *lease;
    OK(um_manager_create(&options, &manager));
    OK(um_alloc(manager, ROWS * PAGE, &table));
    OK(um_alloc(manager, 3 * PAGE, &out));
    number_rows(table);

    // After the header, row r starts with r + 1 and ends with r + 2.
    int64_t indices[] = {ROWS - 2, 3, ROWS - 2};
    um_rows rows = {.size = sizeof rows, .buffer = table, .offset = HEADER, .row_bytes = PAGE,
                    .indices = indices, .count = 3};
    void *first;
    OK(um_lease_rows(&rows, UM_WRITE, 0, NULL, &lease, &first));
    ((unsigned char *)first)[3 * PAGE] += 100;
    OK(um_lease_end(lease));

    static unsigned char read[3 * PAGE], gathered[3 * PAGE];
    OK(um_read_rows(&rows, read));
    CHECK(read[0] == ROWS - 1 && read[PAGE] == 104 && read[2 * PAGE - 1] == 5 && read[3 * PAGE - 1] == ROWS);
    um_range range = {.size = sizeof range, .buffer = out, .bytes = 3 * PAGE, .access = UM_OVERWRITE};
    OK(um_lease_begin(&range, 1, 0, NULL, &lease));
    OK(um_gather(&rows, range.address, 0, NULL));
    OK(um_lease_end(lease));
    OK(um_read(out, 0, 3 * PAGE, gathered));
    CHECK(!memcmp(read, gathered, sizeof read));

    indices[1] = ROWS - 1;
    CHECK(um_read_rows(&rows, read) == UM_ERROR_OUT_OF_BOUNDS);
    OK(um_free(table));
    OK(um_free(out));
    OK(um_manager_destroy(manager));
}

static void disk(void) {
    um_options options = small();
    options.host_limit = 8 * PAGE;
    options.spill_dir = ".";
    options.pack = "off";
    um_manager *manager;
    um_buffer *spilled, *file;
    OK(um_manager_create(&options, &manager));
    OK(um_alloc(manager, ROWS * PAGE, &spilled));
    number_rows(spilled);
    check_rows(spilled);
    um_stats stats = stats_of(manager);
    CHECK(stats.bytes_to_disk > 0 && stats.bytes_from_disk > 0 && stats.host_bytes <= 8 * PAGE);
    CHECK(stats.packs + stats.unpacks + stats.bytes_saved_on_link == 0);
    CHECK(stats.bytes_saved_on_device + stats.bytes_saved_on_host == 0);

    OK(um_create_file(manager, "result", ROWS * PAGE, &file));
    number_rows(file);
    OK(um_flush(file, 0, ROWS * PAGE));
    for (size_t row = 0; row < ROWS; row++) CHECK(byte_of("result", row * PAGE + 9) == (int)row + 1);
    OK(um_free(file));
    OK(um_map_file_writable(manager, "result", 9, 1, &file));
    OK(um_write(file, 0, 1, "x"));
    OK(um_free(file));
    CHECK(byte_of("result", 8) == 1 && byte_of("result", 9) == 'x' && byte_of("result", 10) == 1);

    um_stats later = stats_of(manager);
    CHECK(later.host_wait_ns >= stats.host_wait_ns && later.device_wait_ns >= stats.device_wait_ns);
    OK(um_free(spilled));
    OK(um_manager_destroy(manager));
}

static void packing(void) {
    um_options options = small();
    um_manager *manager;
    um_buffer *table;
    options.pack = "sometimes";
    CHECK(um_manager_create(&options, &manager) == UM_ERROR_INVALID_INPUT);
    options.pack = "on";
    OK(um_manager_create(&options, &manager));
    OK(um_alloc(manager, ROWS * PAGE, &table));
    number_rows(table);
    check_rows(table);
    CHECK(stats_of(manager).packs > 0);
    OK(um_free(table));
    OK(um_manager_destroy(manager));
}

int main(void) {
    rows_by_index();
    disk();
    packing();
    return 0;
}
