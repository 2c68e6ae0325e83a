// As much of cuBLAS as the example uses. Its product is the stand-in driver's kernel `sgemm`.

#include <stdlib.h>

int cuModuleLoadData(void **module, const void *image);
int cuModuleGetFunction(void **function, void *module, const char *name);
int cuModuleUnload(void *module);
int cuLaunchKernel(void *function, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                   unsigned shared, void *stream, void **params, void **extra);

typedef struct { void *module, *sgemm, *stream; } Handle;

int cublasCreate_v2(Handle **out) {
    Handle *handle = *out = calloc(1, sizeof *handle);
    return cuModuleLoadData(&handle->module, "") ||
           cuModuleGetFunction(&handle->sgemm, handle->module, "sgemm");
}

int cublasDestroy_v2(Handle *handle) {
    int failed = cuModuleUnload(handle->module) != 0;
    free(handle);
    return failed;
}

int cublasSetStream_v2(Handle *handle, void *stream) {
    handle->stream = stream;
    return 0;
}

int cublasSgemm_v2(Handle *handle, int transa, int transb, int m, int n, int k, float *alpha,
                   float *a, int lda, float *b, int ldb, float *beta, float *c, int ldc) {
    if (transa || transb || lda != m || ldb != k || ldc != m || *alpha != 1 || *beta != 1)
        return 15; // CUBLAS_STATUS_NOT_SUPPORTED
    void *params[] = {&a, &b, &c, &m, &n, &k};
    return cuLaunchKernel(handle->sgemm, 1, 1, 1, 1, 1, 1, 0, handle->stream, params, NULL) != 0;
}
