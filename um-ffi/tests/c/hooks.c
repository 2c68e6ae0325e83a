// The allocator hooks, called as the frameworks call them: through pointers of their own types.

#include "check.h"

#include <pthread.h>

static void *(*torch_alloc)(size_t, int, void *) = um_torch_alloc;
static void (*torch_free)(void *, size_t, int, void *) = um_torch_free;
static void *(*cupy_alloc)(void *, size_t, int) = um_cupy_alloc;
static void (*cupy_free)(void *, void *, int) = um_cupy_free;

static um_buffer *buffer_at(void *address) {
    um_buffer *buffer;
    um_find(address, &buffer, NULL);
    return buffer;
}

static void past_the_budget_on_device_1(void *stream) {
    char *tensor = torch_alloc(3 * BUDGET / 2, 1, stream), *array = cupy_alloc(NULL, 1000, 1);
    CHECK(tensor && array && (uintptr_t)tensor % 256 == 0 && (uintptr_t)array % 256 == 0);
    device_fill(tensor, 5, 3 * BUDGET / 2, stream);
    device_copy(array, tensor + BUDGET, 600, stream);
    if (!on("sim")) CU(cuStreamSynchronize, (void *), stream);
    CHECK(holds(buffer_at(tensor + 99), 0, 3 * BUDGET / 2, 5));
    CHECK(holds(buffer_at(array), 0, 600, 5) && holds(buffer_at(array), 600, 400, 0));
    if (on("cuda")) {
        uint64_t now, peak;
        CU(um_standin_device_memory, (int, uint64_t *, uint64_t *), 1, &now, &peak);
        CHECK(peak >= BUDGET / 2 && peak <= BUDGET);
        CU(um_standin_device_memory, (int, uint64_t *, uint64_t *), 0, &now, &peak);
        CHECK(peak == 0);
    }

    // Work that is still queued at the free must not reach the memory's next owner.
    device_fill(array, 6, 1000, stream);
    cupy_free(NULL, array, 1);
    CHECK(!buffer_at(array));
    array = cupy_alloc(NULL, 1000, 1);
    if (!on("sim")) CU(cuStreamSynchronize, (void *), stream);
    CHECK(holds(buffer_at(array), 0, 1000, 0));
    cupy_free(NULL, array, 1);
    torch_free(tensor, 3 * BUDGET / 2, 1, stream);
    CHECK(!buffer_at(tensor));
}

static void mistakes(um_manager *manager) {
    CHECK(!torch_alloc(0, 1, NULL));
    CHECK(!torch_alloc(SIZE_MAX, 1, NULL) && strstr(um_last_error(), "limit"));
    CHECK(!cupy_alloc(NULL, 1, -1) && strstr(um_last_error(), "device -1"));
    torch_free(NULL, 0, 1, NULL);

    char *tensor = torch_alloc(512, 1, NULL);
    torch_free(tensor + 8, 512, 1, NULL);
    CHECK(strstr(um_last_error(), "8 bytes into"));
    FAILS(um_free(buffer_at(tensor)), INVALID_INPUT, "framework");
    torch_free(tensor, 512, 1, NULL);
    torch_free(tensor, 512, 1, NULL);
    CHECK(strstr(um_last_error(), "no live buffer"));

    um_buffer *own;
    void *address;
    OK(um_alloc(manager, 512, &own));
    OK(um_device_address(own, 0, &address));
    cupy_free(NULL, address, 1);
    CHECK(strstr(um_last_error(), "um_free"));
    cupy_free(NULL, &address, 1);
    OK(um_free(own));
}

static void *survivor, *late_stream;

// It runs after the thread's own variables have been destroyed.
static void free_at_thread_end(void *address) {
    torch_free(address, 1, 1, NULL);
    torch_free(address, 1, 1, NULL);
}

static void *short_lived_thread(void *unused) {
    pthread_key_t key;
    void *address = torch_alloc(1, 1, unused);
    CHECK(address && um_free(NULL) && !pthread_key_create(&key, free_at_thread_end));
    CHECK(!pthread_setspecific(key, address));
    return address;
}

static void free_at_exit(void) {
    device_fill(survivor, 8, PAGE, late_stream);
    if (!on("sim")) CU(cuStreamSynchronize, (void *), late_stream);
    CHECK(holds(buffer_at(survivor), 0, PAGE, 8));
    torch_free(survivor, PAGE, 1, late_stream);
    CHECK(!buffer_at(survivor));
    check_driver(0);
    puts("freed at exit");
}

int main(void) {
    atexit(free_at_exit);
    late_stream = new_stream(1);
    um_manager *manager = manager_on((int[]){1}, 1);
    OK(um_set_hook_manager(manager));
    past_the_budget_on_device_1(late_stream);
    mistakes(manager);

    pthread_t thread;
    void *address;
    CHECK(!pthread_create(&thread, NULL, short_lived_thread, NULL));
    CHECK(!pthread_join(thread, &address) && !buffer_at(address));

    // Device 0 has no manager set, and UM_BUDGET is half of ours.
    address = torch_alloc(BUDGET, 0, NULL);
    CHECK(address && stats_of(buffer_at(address)).resident_bytes <= BUDGET / 2);
    torch_free(address, BUDGET, 0, NULL);

    // This allocation becomes all that keeps its manager alive.
    survivor = torch_alloc(PAGE, 1, late_stream);
    OK(um_manager_destroy(manager));
    manager = manager_on((int[]){0, 1}, 2);
    OK(um_set_hook_manager(manager));
    OK(um_manager_destroy(manager));
    return 0;
}
