// A CUDA program that knows nothing of um, for command.rs. It fills and checks 32 MiB.

#include <dlfcn.h>
#include <stdio.h>

#define BLOCK ((size_t)2 << 20)
#define BLOCKS 16
#define CU(name, types, ...) \
    if (((int(*) types)dlsym(driver, #name))(__VA_ARGS__)) return 1

int main(void) {
    static unsigned char bytes[BLOCK];
    void *driver = dlopen("libcuda.so.1", RTLD_NOW), *context, *blocks[BLOCKS];
    if (!driver) return 1;
    CU(cuInit, (unsigned), 0);
    CU(cuDevicePrimaryCtxRetain, (void **, int), &context, 0);
    CU(cuCtxSetCurrent, (void *), context);
    for (int n = 0; n < BLOCKS; n++) {
        CU(cuMemAlloc_v2, (void **, size_t), &blocks[n], BLOCK);
        CU(cuMemsetD8_v2, (void *, unsigned char, size_t), blocks[n], n + 1, BLOCK);
    }
    for (int n = 0; n < BLOCKS; n++) {
        CU(cuMemcpyDtoH_v2, (void *, void *, size_t), bytes, blocks[n], BLOCK);
        if (bytes[0] != n + 1 || bytes[BLOCK - 1] != n + 1) return 2;
    }
    puts("right");
    return 7;
}
