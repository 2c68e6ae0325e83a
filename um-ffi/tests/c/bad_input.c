// Every mistake gives its error number and a cause, and changes no data.

#include "check.h"

#include <pthread.h>

static um_manager *manager;
// Every byte is 7 from start to end.
static um_buffer *buffer;
static um_buffer *made;
static um_view *view;
static um_lease *lease;
static void *data;

#define BYTES (8 * PAGE)

static void refused_everywhere(void *handle) {
    um_stats stats = {.size = sizeof stats};
    um_info info = {.size = sizeof info};
    um_range range = range_of(handle, 0, 1, UM_READ);
    uint64_t word;
    size_t size;
    um_status results[] = {
        um_manager_destroy(handle), um_manager_info(handle, &info), um_manager_stats(handle, &stats),
        um_get_budget(handle, 0, &word), um_set_budget(handle, 0, BUDGET), um_synchronize(handle),
        um_finish_recording(handle), um_set_hook_manager(handle), um_alloc(handle, 1, &made),
        um_alloc_always_mapped(handle, 1, 0, &made), um_map_file(handle, "data", 0, 1, &made),
        um_free(handle), um_buffer_size(handle, &size), um_buffer_stats(handle, &stats),
        um_device_address(handle, 0, &data), um_unified_address(handle, &data),
        um_find(handle, &made, NULL), um_view_begin(handle, 0, 1, UM_READ, &view, &data),
        um_view_end(handle), um_read(handle, 0, 1, &word), um_write(handle, 0, 1, "x"),
        um_lease_begin(&range, 1, 0, NULL, &lease), um_lease_end(handle),
        um_copy(handle, 0, buffer, 0, 1, 0, NULL), um_copy(buffer, 0, handle, 0, 1, 0, NULL),
        um_prefetch(handle, 0, 1, 0), um_evict(handle, 0, 1), um_discard(handle, 0, 1),
        um_advise(handle, 0, 1, UM_ADVISE_PIN, 0), um_unadvise(handle, 0, 1, UM_ADVISE_PIN, 0),
    };
    for (size_t i = 0; i < sizeof results / sizeof *results; i++)
        CHECK(results[i] == UM_ERROR_BAD_HANDLE);
    CHECK(!made && !view && !lease && !data);
}

static void handles(void) {
    um_manager *old_manager = manager_on(NULL, 0);
    um_buffer *old_buffer, *successor;
    void *address, *foreign = malloc(64);
    OK(um_alloc(old_manager, PAGE, &old_buffer));
    OK(um_device_address(old_buffer, 0, &address));
    um_range mixed[] = {range_of(buffer, 0, 1, UM_OVERWRITE), range_of(old_buffer, 0, 1, UM_READ)};
    FAILS(um_lease_begin(mixed, 2, 0, NULL, &lease), INVALID_INPUT, "another manager");

    // A lease outlives the handles of its buffer and its manager.
    OK(um_lease_begin(&mixed[1], 1, 0, NULL, &lease));
    OK(um_manager_destroy(old_manager));
    OK(um_free(old_buffer));
    FAILS(um_find(address, &made, NULL), BAD_HANDLE, "no live buffer");
    OK(um_lease_end(lease));
    OK(um_view_begin(buffer, 0, 1, UM_READ, &view, &data));
    OK(um_view_end(view));
    OK(um_alloc(manager, 100, &successor));

    void *bad[] = {NULL, foreign, &view, (void *)1, (void *)-1, old_manager, old_buffer, view, lease};
    for (size_t i = 0; i < sizeof bad / sizeof *bad; i++) refused_everywhere(bad[i]);
    FAILS(um_free((um_buffer *)manager), BAD_HANDLE, "not a live buffer");
    FAILS(um_manager_destroy((um_manager *)buffer), BAD_HANDLE, "not a live manager");
    OK(um_device_address(successor, 0, &address));
    FAILS(um_find((char *)address + 100, &made, NULL), BAD_HANDLE, "no live buffer");
    OK(um_free(successor));
    free(foreign);
}

static void arguments(void) {
    FAILS(um_alloc(manager, 1, NULL), INVALID_INPUT, "`buffer` is null");
    FAILS(um_alloc(manager, SIZE_MAX, &made), INVALID_INPUT, "limit");
    FAILS(um_alloc_always_mapped(manager, 1, 1, &made), INVALID_INPUT, "device 1");
    FAILS(um_view_begin(buffer, 0, BYTES, UM_OVERWRITE, &view, NULL), INVALID_INPUT, "`data`");
    FAILS(um_view_begin(buffer, 0, 1, 0, &view, &data), INVALID_INPUT, "UM_READ");
    FAILS(um_write(buffer, 0, BYTES, NULL), INVALID_INPUT, "`from`");
    FAILS(um_read(buffer, 0, 1, NULL), INVALID_INPUT, "`to`");
    OK(um_read(buffer, BYTES, 0, NULL));
    FAILS(um_write(buffer, BYTES, 1, "x"), OUT_OF_BOUNDS, "outside");
    FAILS(um_discard(buffer, 2, SIZE_MAX), OUT_OF_BOUNDS, "outside");
    FAILS(um_prefetch(buffer, 0, 1, -2), INVALID_INPUT, "device -2");
    FAILS(um_advise(buffer, 0, 1, 99, 0), INVALID_INPUT, "UM_ADVISE_");
    FAILS(um_advise(buffer, 0, 1, UM_ADVISE_PIN, UM_HOST), INVALID_INPUT, "device -1");
    FAILS(um_copy(buffer, 0, buffer, 1, 2 * PAGE, 0, NULL), CONFLICT, "");

    um_range ranges[] = {range_of(buffer, 0, PAGE, UM_OVERWRITE), range_of(buffer, BYTES, 1, UM_READ)};
    FAILS(um_lease_begin(ranges, 2, 0, NULL, &lease), OUT_OF_BOUNDS, "outside");
    FAILS(um_lease_begin(ranges, 1, 0, NULL, NULL), INVALID_INPUT, "`lease`");
    FAILS(um_lease_begin(ranges, 1, 3, NULL, &lease), INVALID_INPUT, "device 3");
    FAILS(um_lease_begin(ranges, 0, 0, NULL, &lease), INVALID_INPUT, "not 0");
    FAILS(um_lease_begin(ranges, SIZE_MAX, 0, NULL, &lease), INVALID_INPUT, "ranges");
    FAILS(um_lease_begin(NULL, 1, 0, NULL, &lease), INVALID_INPUT, "null");
    ranges[1].size = 0;
    FAILS(um_lease_begin(ranges, 2, 0, NULL, &lease), INVALID_INPUT, "sizeof(um_range)");

    OK(um_view_begin(buffer, 0, 1, UM_READ, &view, &data));
    FAILS(um_lease_begin(ranges, 1, 0, NULL, &lease), CONFLICT, "");
    OK(um_view_end(view));

    um_buffer *large;
    OK(um_set_budget(manager, 0, 2 * BUDGET));
    OK(um_alloc(manager, BUDGET, &large));
    OK(um_advise(buffer, 0, BYTES, UM_ADVISE_PIN, 0));
    OK(um_advise(large, 0, BUDGET, UM_ADVISE_PIN, 0));
    FAILS(um_set_budget(manager, 0, BUDGET), OUT_OF_DEVICE_MEMORY, "pinned");
    OK(um_free(large));

    um_buffer *file;
    FAILS(um_map_file(manager, NULL, 0, 1, &file), INVALID_INPUT, "null");
    CHECK(um_map_file(manager, "no\xff", 0, 1, &file) && strstr(um_last_error(), "No such file"));
    OK(um_map_file(manager, "/proc/self/exe", 0, 4, &file));
    FAILS(um_write(file, 0, 1, "x"), READ_ONLY, "");
    OK(um_free(file));
}

static void settings(void) {
    um_manager *other;
    int negative = -1;
#define WITH(...) um_manager_create(&(um_options){.size = sizeof(um_options), __VA_ARGS__}, &other)
    FAILS(WITH(.backend = "gpu"), INVALID_INPUT, "cuda-managed");
    FAILS(WITH(.policy = "\xff"), INVALID_INPUT, "lru");
    FAILS(WITH(.page_size = 3 * PAGE), INVALID_INPUT, "power of two");
    FAILS(WITH(.depth = -2), INVALID_INPUT, "depth");
    FAILS(WITH(.device_count = 1), INVALID_INPUT, "`devices`");
    FAILS(WITH(.devices = &negative, .device_count = 1), INVALID_INPUT, "device -1");
    FAILS(um_manager_create(&(um_options){0}, &other), INVALID_INPUT, "sizeof(um_options)");

    // The structs of a later release, with fields that this library does not know.
    struct { um_options known; uint64_t newer; } options = {{.size = sizeof options}, 1};
    FAILS(um_manager_create(&options.known, &other), UNSUPPORTED, "newer");
    options.newer = 0;
    OK(um_manager_create(&options.known, &other));
    OK(um_manager_destroy(other));
    struct { um_stats known; uint64_t newer, beyond; } stats = {{.size = sizeof stats - 8}, 1, 1};
    OK(um_buffer_stats(buffer, &stats.known));
    CHECK(stats.known.resident_bytes == BYTES && stats.newer == 0 && stats.beyond == 1);
    struct { um_range known; uint64_t newer; } ranges[2] = {0};
    for (int i = 0; i < 2; i++) {
        ranges[i].known = range_of(buffer, i * PAGE, 1, UM_READ);
        ranges[i].known.size = sizeof *ranges;
    }
    OK(um_lease_begin(&ranges->known, 2, 0, NULL, &lease));
    CHECK(ranges[1].known.address == (char *)ranges[0].known.address + PAGE);
    OK(um_lease_end(lease));
}

static um_buffer *contested[500];

static void *free_all(void *freed) {
    for (int i = 0; i < 500; i++) *(int *)freed += um_free(contested[i]) == UM_OK;
    return NULL;
}

static void racing_frees(void) {
    pthread_t thread;
    int freed[2] = {0, 0};
    for (int i = 0; i < 500; i++) OK(um_alloc(manager, i, &contested[i]));
    CHECK(!pthread_create(&thread, NULL, free_all, &freed[0]));
    free_all(&freed[1]);
    CHECK(!pthread_join(thread, NULL) && freed[0] + freed[1] == 500);
}

static void driver_failures(void) {
    um_manager *other;
    OK(um_unadvise(buffer, 0, BYTES, UM_ADVISE_PIN, 0));
    CU(um_standin_set, (const char *), "fail=cuStreamGetCtx:1:999");
    um_range range = range_of(buffer, 0, BYTES, UM_READ);
    FAILS(um_lease_begin(&range, 1, 0, NULL, &lease), DRIVER, "cuStreamGetCtx");
    OK(um_lease_begin(&range, 1, 0, NULL, &lease));
    OK(um_lease_end(lease));
    CHECK(holds(buffer, 0, BYTES, 7));

    CU(um_standin_set, (const char *), "vmm=0");
    FAILS(um_manager_create(NULL, &other), UNAVAILABLE, "");
    CU(um_standin_lose_contexts, (int), 700);
    FAILS(um_synchronize(manager), DEVICE_LOST, "");
    FAILS(um_alloc(manager, 1, &made), DEVICE_LOST, "");
}

int main(void) {
    static char sevens[BYTES];
    CHECK(!strcmp(um_last_error(), ""));
    manager = manager_on(NULL, 0);
    OK(um_alloc(manager, BYTES, &buffer));
    OK(um_write(buffer, 0, BYTES, memset(sevens, 7, BYTES)));

    handles();
    arguments();
    settings();
    racing_frees();
    CHECK(holds(buffer, 0, BYTES, 7));
    check_driver(0);
    if (on("cuda")) driver_failures();
    OK(um_free(buffer));
    OK(um_manager_destroy(manager));
    return 0;
}
