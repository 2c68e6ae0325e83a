// Gathering rows. After a change: python um-cli/kernels/build.py um-cuda/kernels/gather.cu
//
// The GPU translates scattered host addresses at under half the link's rate, so a counting sort
// first brings the picks nearly into the order of their rows. Blocks start in order, and each thread
// does one thing, so the rows being read at any time lie close together.

typedef unsigned int u32;
typedef unsigned long long u64;

constexpr u32 THREADS = 256;
constexpr u64 CARRIED = 1ull << 63;

// Mirrored in src/gather.rs.
struct Gather {
  const char* table;
  const char* carried;  // the rows of the picks that have the bit CARRIED
  char* to;
  u64 row_bytes;
  u64 unit;  // 1, 2, 4, 8 or 16: divides row_bytes and the three addresses
  const u64* picks;
  u64 count;
  u32* order;   // the picks' indices as sorted; null if they are not
  u32* starts;  // for each bucket: 0, then its size, then its next place in `order`
  u64 buckets;
  u64 shift;  // a bucket has 2 to this power rows
};

static __device__ u64 thread_number() { return (u64)blockIdx.x * THREADS + threadIdx.x; }

static __device__ u32* bucket_of(const Gather& g, u64 pick) { return g.starts + (g.picks[pick] >> g.shift); }

// A thread for each pick. None is carried, here and in the next two.
extern "C" __global__ void __launch_bounds__(THREADS) um_gather_count(Gather g) {
  if (thread_number() < g.count) atomicAdd(bucket_of(g, thread_number()), 1u);
}

// One block.
extern "C" __global__ void __launch_bounds__(THREADS) um_gather_scan(Gather g) {
  __shared__ u32 sums[THREADS];
  const u64 each = (g.buckets + THREADS - 1) / THREADS;
  const u64 first = threadIdx.x * each, end = min(first + each, g.buckets);
  u32 sum = 0;
  for (u64 bucket = first; bucket < end; bucket++) sum += g.starts[bucket];
  sums[threadIdx.x] = sum;
  __syncthreads();
  u32 start = 0;
  for (u32 thread = 0; thread < threadIdx.x; thread++) start += sums[thread];
  for (u64 bucket = first; bucket < end; bucket++) {
    const u32 size = g.starts[bucket];
    g.starts[bucket] = start;
    start += size;
  }
}

// A thread for each pick.
extern "C" __global__ void __launch_bounds__(THREADS) um_gather_place(Gather g) {
  if (thread_number() < g.count) g.order[atomicAdd(bucket_of(g, thread_number()), 1u)] = (u32)thread_number();
}

// A thread for each unit, if the grid is large enough.
extern "C" __global__ void __launch_bounds__(THREADS) um_gather_copy(Gather g) {
  const u64 bytes = g.count * g.row_bytes, step = (u64)gridDim.x * THREADS * g.unit;
  for (u64 byte = thread_number() * g.unit; byte < bytes; byte += step) {
    const u64 sorted = byte / g.row_bytes, within = byte - sorted * g.row_bytes;
    const u64 index = g.order ? g.order[sorted] : sorted, pick = g.picks[index];
    const char* from = (pick & CARRIED ? g.carried : g.table) + (pick & ~CARRIED) * g.row_bytes + within;
    char* to = g.to + index * g.row_bytes + within;
    if (g.unit == 16) *(uint4*)to = *(const uint4*)from;
    else if (g.unit == 8) *(u64*)to = *(const u64*)from;
    else if (g.unit == 4) *(u32*)to = *(const u32*)from;
    else if (g.unit == 2) *(unsigned short*)to = *(const unsigned short*)from;
    else *to = *from;
  }
}
