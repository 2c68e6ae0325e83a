// Where CUDA cannot start, a manager falls back to the simulator, and the hooks do not.

#include "check.h"

int main(void) {
    um_manager *manager;
    um_info info = {.size = sizeof info};
    OK(um_manager_create(NULL, &manager));
    OK(um_manager_info(manager, &info));
    CHECK(!strcmp(info.backend, "sim"));
    CHECK(!um_torch_alloc(1, 0, NULL) && strstr(um_last_error(), "NO_DEVICE"));
    return 0;
}
