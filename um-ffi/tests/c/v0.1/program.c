// A program of release 0.1 that calls every function but the hooks. It must work unchanged with
// every later library, whether it is compiled with that library's header or with the one beside it.

#include "../check.h"

static void leases(um_manager *manager, void *stream) {
    um_buffer *a, *b;
    um_lease *lease;
    OK(um_alloc(manager, 2 * BUDGET, &a));
    OK(um_alloc(manager, 2 * BUDGET, &b));
    for (size_t page = 0; page < 32; page++) {
        um_range range = range_of(a, page * PAGE, PAGE, UM_OVERWRITE);
        OK(um_lease_begin(&range, 1, 0, stream, &lease));
        device_fill(range.address, (int)page + 1, PAGE, stream);
        OK(um_lease_end(lease));
    }

    // Four times the budget in one lease, with the written range first.
    um_range both[] = {range_of(b, 0, 2 * BUDGET, UM_WRITE), range_of(a, 0, 2 * BUDGET, UM_READ)};
    OK(um_lease_begin(both, 2, 0, stream, &lease));
    device_copy(both[0].address, both[1].address, 2 * BUDGET, stream);
    OK(um_lease_end(lease));
    for (size_t page = 0; page < 32; page++) CHECK(holds(b, page * PAGE, PAGE, (int)page + 1));

    void *start;
    um_buffer *found;
    size_t offset, bytes;
    OK(um_device_address(b, 0, &start));
    OK(um_find((char *)start + 2 * BUDGET - 1, &found, &offset));
    OK(um_buffer_size(found, &bytes));
    CHECK(start == both[0].address && found == b && offset == bytes - 1 && bytes == 2 * BUDGET);

    OK(um_copy(b, 5, a, 3 * PAGE, 100, 1, NULL));
    CHECK(holds(b, 0, 5, 1) && holds(b, 5, 100, 4) && holds(b, 105, 5, 1));

    um_stats stats = {.size = sizeof stats};
    OK(um_manager_stats(manager, &stats));
    CHECK(stats.requests >= 96 && stats.evictions >= 16 && stats.bytes_to_host >= BUDGET);
    OK(um_free(a));
    OK(um_free(b));
}

static void hints(um_manager *manager) {
    um_buffer *buffer;
    um_view *view;
    void *data;
    OK(um_alloc(manager, 8 * PAGE, &buffer));
    OK(um_view_begin(buffer, 0, 8 * PAGE, UM_OVERWRITE, &view, &data));
    memset(data, 7, 8 * PAGE);
    OK(um_view_end(view));

    OK(um_prefetch(buffer, 0, 4 * PAGE, 0));
    CHECK(stats_of(buffer).resident_bytes == 4 * PAGE && stats_of(buffer).prefetches == 4);
    OK(um_advise(buffer, 0, 2 * PAGE, UM_ADVISE_PIN, 0));
    OK(um_evict(buffer, 0, 8 * PAGE));
    CHECK(stats_of(buffer).resident_bytes == 2 * PAGE);
    OK(um_unadvise(buffer, 0, 2 * PAGE, UM_ADVISE_PIN, 0));
    OK(um_evict(buffer, 0, 8 * PAGE));
    CHECK(stats_of(buffer).resident_bytes == 0);

    OK(um_advise(buffer, 0, PAGE, UM_ADVISE_ACCESSED_BY, 0));
    OK(um_advise(buffer, PAGE, PAGE, UM_ADVISE_PREFERRED_LOCATION, UM_HOST));
    OK(um_advise(buffer, 2 * PAGE, PAGE, UM_ADVISE_READ_MOSTLY, 0));
    um_range range = range_of(buffer, 0, 2 * PAGE, UM_READ);
    um_lease *lease;
    OK(um_lease_begin(&range, 1, 0, NULL, &lease));
    OK(um_lease_end(lease));
    CHECK(stats_of(buffer).in_place_maps == 2);

    OK(um_prefetch(buffer, 0, 8 * PAGE, UM_HOST));
    OK(um_discard(buffer, 10, 2 * PAGE));
    CHECK(holds(buffer, 0, 10, 7) && holds(buffer, 10, 2 * PAGE, 0));
    CHECK(holds(buffer, 2 * PAGE + 10, PAGE, 7));
    OK(um_free(buffer));
}

static void other_buffers(um_manager *manager, void *stream) {
    um_buffer *file, *mapped, *unified, *found;
    FILE *out = fopen("data", "w");
    CHECK(out && fputs("header:payload", out) >= 0 && !fclose(out));
    OK(um_map_file(manager, "data", 7, 7, &file));
    OK(um_alloc_always_mapped(manager, 2 * BUDGET, 0, &mapped));
    OK(um_alloc(manager, 4 * PAGE, &unified));

    void *data;
    um_view *view;
    OK(um_copy(unified, 1, file, 0, 7, 0, stream));
    OK(um_write(unified, 0, 1, "<"));
    OK(um_view_begin(unified, 0, 9, UM_READ, &view, &data));
    CHECK(!strcmp(data, "<payload"));
    OK(um_view_end(view));

    OK(um_device_address(mapped, 0, &data));
    device_fill(data, 9, 2 * BUDGET, stream);
    CHECK(holds(mapped, 0, 2 * BUDGET, 9));
    OK(um_free(mapped));

    if (on("cuda")) {
        CHECK(um_unified_address(unified, &data) == UM_ERROR_UNSUPPORTED);
    } else {
        OK(um_unified_address(unified, &data));
        CHECK(!strcmp(data, "<payload"));
        memset((char *)data + PAGE, 3, PAGE);
        OK(um_find((char *)data + PAGE, &found, NULL));
        CHECK(found == unified && holds(unified, PAGE, PAGE, 3));
    }
    OK(um_free(unified));
    OK(um_free(file));
}

int main(void) {
    void *stream = new_stream(1);
    int ordinals[] = {1, 0};
    um_options options = {.size = sizeof options, .backend = getenv("UM_BACKEND"), .budget = BUDGET,
                          .page_size = PAGE, .policy = "lru", .prefetch = "none", .devices = ordinals,
                          .device_count = 2, .host_limit = 64 << 20, .pinned_limit = 64 << 20,
                          .seed = 1, .record = "run.umtrace", .depth = UM_DEPTH_NONE};
    um_manager *manager;
    um_info info = {.size = sizeof info};
    OK(um_manager_create(&options, &manager));
    OK(um_manager_info(manager, &info));
    CHECK(on(info.backend) && info.page_size == PAGE && info.host_limit == 64 << 20);
    CHECK(info.device_count == 2 && info.exact == !on("cuda-managed") && strchr(um_version(), '.'));

    leases(manager, stream);
    hints(manager);
    other_buffers(manager, stream);

    uint64_t budget;
    OK(um_set_budget(manager, 1, 2 * BUDGET));
    OK(um_get_budget(manager, 1, &budget));
    CHECK(budget == 2 * BUDGET);
    OK(um_synchronize(manager));
    OK(um_finish_recording(manager));
    CHECK(!remove("run.umtrace"));
    OK(um_manager_destroy(manager));
    end_stream(stream, 1);
    check_driver(1);
    return 0;
}
