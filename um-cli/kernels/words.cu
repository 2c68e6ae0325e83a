// Kernels over 32-bit words: sweep, gather and matmul.
//
// Every kernel in this folder takes one struct of 64-bit fields, mirrored in its workload, runs
// in blocks of THREADS threads, and gives the same result on a grid of any size.

typedef unsigned int u32;
typedef unsigned long long u64;

constexpr u32 THREADS = 256;
constexpr u32 WARPS = THREADS / 32;

// Adds every thread's `value` to `total`, with one atomic for the block.
static __device__ void add_up(u64 value, u64* total) {
  __shared__ u64 of_warp[WARPS];
  for (u32 step = 16; step; step >>= 1) value += __shfl_xor_sync(~0u, value, step);
  if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = value;
  __syncthreads();
  if (threadIdx.x == 0) {
    for (u32 warp = 1; warp < WARPS; warp++) value += of_warp[warp];
    atomicAdd(total, value);
  }
}

static __device__ u64 sum_of(uint4 v) { return (u64)v.x + v.y + v.z + v.w; }

struct Sweep {
  u32* words;
  u64 count;
  u64 add;  // added to each word once it has been read; 0 writes nothing
  u64* total;
};

extern "C" __global__ void __launch_bounds__(THREADS, 4) sweep(Sweep a) {
  constexpr u32 IN_FLIGHT = 4;
  const u32 add = (u32)a.add;
  const u64 misaligned = (0 - (u64)a.words) % 16 / 4;
  const u64 head = misaligned < a.count ? misaligned : a.count;
  const u64 quads = (a.count - head) / 4;
  uint4* body = (uint4*)(a.words + head);

  u64 sum = 0;
  const u64 step = (u64)gridDim.x * THREADS * IN_FLIGHT;
  for (u64 at = (u64)blockIdx.x * THREADS * IN_FLIGHT + threadIdx.x; at < quads; at += step) {
    uint4 v[IN_FLIGHT];
#pragma unroll
    for (u32 i = 0; i < IN_FLIGHT; i++)
      v[i] = at + i * THREADS < quads ? body[at + i * THREADS] : make_uint4(0, 0, 0, 0);
#pragma unroll
    for (u32 i = 0; i < IN_FLIGHT; i++) {
      sum += sum_of(v[i]);
      if (add && at + i * THREADS < quads)
        body[at + i * THREADS] = make_uint4(v[i].x + add, v[i].y + add, v[i].z + add, v[i].w + add);
    }
  }
  // The words before and after the aligned body: six at most.
  if (blockIdx.x == 0 && threadIdx.x < a.count - 4 * quads) {
    u32* word = a.words + threadIdx.x + (threadIdx.x < head ? 0 : 4 * quads);
    sum += *word;
    if (add) *word += add;
  }
  add_up(sum, a.total);
}

struct Gather {
  const uint4* rows;  // rows `first` to `first + count`, of 512 bytes each; other picks are skipped
  u64 first;
  u64 count;
  const u64* picks;
  u64 pick_count;
  u64* total;
};

// A warp reads a row with one load.
extern "C" __global__ void __launch_bounds__(THREADS, 4) gather(Gather a) {
  constexpr u32 IN_FLIGHT = 4;
  const u64 warp = (u64)blockIdx.x * WARPS + threadIdx.x / 32;
  u64 sum = 0;
  for (u64 at = warp * IN_FLIGHT; at < a.pick_count; at += (u64)gridDim.x * WARPS * IN_FLIGHT) {
    uint4 v[IN_FLIGHT];
#pragma unroll
    for (u32 i = 0; i < IN_FLIGHT; i++) {
      const u64 row = at + i < a.pick_count ? a.picks[at + i] - a.first : a.count;
      v[i] = row < a.count ? a.rows[row * 32 + threadIdx.x % 32] : make_uint4(0, 0, 0, 0);
    }
#pragma unroll
    for (u32 i = 0; i < IN_FLIGHT; i++) sum += sum_of(v[i]);
  }
  add_up(sum, a.total);
}

struct Matmul {
  const u32* left;
  const u32* right;
  u32* product;  // product += left * right, all square and in row order
  u64 side;      // a multiple of 64
};

// A block computes 64 by 64 elements at a time, and a thread 4 by 4 of them.
extern "C" __global__ void __launch_bounds__(THREADS, 2) matmul(Matmul a) {
  __shared__ u32 left[64][17];
  __shared__ u32 right[16][64];
  const u32 x = threadIdx.x % 16, y = threadIdx.x / 16;
  const u64 across = a.side / 64;
  for (u64 piece = blockIdx.x; piece < across * across; piece += gridDim.x) {
    const u64 top = piece / across * 64, edge = piece % across * 64;
    u32 sum[4][4] = {};
    for (u64 inner = 0; inner < a.side; inner += 16) {
      __syncthreads();
#pragma unroll
      for (u32 i = 0; i < 4; i++) {
        left[y + 16 * i][x] = a.left[(top + y + 16 * i) * a.side + inner + x];
        right[y][x + 16 * i] = a.right[(inner + y) * a.side + edge + x + 16 * i];
      }
      __syncthreads();
#pragma unroll 4
      for (u32 k = 0; k < 16; k++)
#pragma unroll
        for (u32 i = 0; i < 4; i++)
#pragma unroll
          for (u32 j = 0; j < 4; j++) sum[i][j] += left[y + 16 * i][k] * right[k][x + 16 * j];
    }
#pragma unroll
    for (u32 i = 0; i < 4; i++)
#pragma unroll
      for (u32 j = 0; j < 4; j++)
        a.product[(top + y + 16 * i) * a.side + edge + x + 16 * j] += sum[i][j];
  }
}
