/* What the stand-in driver offers beside the CUDA driver API. Each function returns a CUresult. */
#ifndef UM_STANDIN_H
#define UM_STANDIN_H

#include <stddef.h>
#include <stdint.h>

/* One launch of a kernel. A call that fails does not return success, and loses the context once the
 * kernel has returned. */
typedef struct um_standin_launch {
    void *const *params;
    unsigned grid[3], block[3];
    int (*read)(const struct um_standin_launch *, uint64_t from, void *to, size_t bytes);
    int (*write)(const struct um_standin_launch *, uint64_t to, const void *from, size_t bytes);
    /* The address of a variable of the kernel's module, and of a texture's memory; or 0. */
    uint64_t (*variable)(const struct um_standin_launch *, const char *name);
    uint64_t (*texture)(const struct um_standin_launch *, uint64_t object);
} um_standin_launch;

/* A kernel that every module has. Its body runs once for a launch, not for each thread. Without a
 * body it is a variable of `sizes[0]` bytes, which starts as zeros. */
typedef struct {
    const char *name;
    void (*body)(const um_standin_launch *);
    /* Of each parameter, up to the first 0. */
    size_t sizes[16];
} um_standin_symbol;

/* The list ends with a null name. The setting `symbols=LIBRARY` adds that library's array
 * `um_standin_symbols`, for a program that knows nothing of the stand-in. */
int um_standin_add(const um_standin_symbol *symbols);

int um_standin_set(const char *settings);
/* Takes the violations, a line for each. */
int um_standin_problems(int with_leaks, char *lines, size_t capacity);
int um_standin_device_memory(int device, uint64_t *current, uint64_t *peak);
/* "" counts the calls of every function. */
int um_standin_count(const char *function, uint64_t *calls);
/* How many of this thread's calls have had to wait, and how many of those for a kernel. */
int um_standin_waits(uint64_t *all, uint64_t *for_kernels);
int um_standin_lose_contexts(int code);

#endif
