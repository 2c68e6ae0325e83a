// The conformance suite's kernels. kernels.rs has the same ones as closures.
// After a change: python um-cli/kernels/build.py tests/conformance/harness/kernels.cu

typedef unsigned long long u64;

#define EACH(i, len) \
    for (u64 i = blockIdx.x * (u64)blockDim.x + threadIdx.x; i < len; i += gridDim.x * (u64)blockDim.x)

extern "C" __global__ void test_add(u64 *to, const u64 *from, u64 len, u64 amount) {
    EACH(i, len) to[i] = from[i] + amount;
}

// One block, so that the sum needs no atomics on memory that may be the host's.
extern "C" __global__ void test_checksum(u64 *to, const u64 *from, u64 len, u64) {
    __shared__ u64 total;
    if (threadIdx.x == 0) total = 0;
    __syncthreads();
    u64 sum = 0;
    EACH(i, len) sum += from[i] * (2 * i + 1);
    atomicAdd(&total, sum);
    __syncthreads();
    if (threadIdx.x == 0) *to = total;
}

// Takes about `micros` microseconds at 2 GHz.
extern "C" __global__ void test_delay(u64 *, const u64 *, u64, u64 micros) {
    for (long long start = clock64(); clock64() - start < (long long)micros * 2000;) {}
}
