// Runs the kernels on the CPU: a block at a time, its threads as coroutines that meet at barriers.
//
//     emulation START END PIECE_BYTES... <plain >results
//
// The results are the estimate and the size as u32, the pieces, which start as 0xA5, and a page of
// 0xEE into which the range was unpacked.

#include <ucontext.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <iostream>
#include <iterator>
#include <vector>

#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(threads)
#define __shared__ static

using std::max;
using std::min;

struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

constexpr unsigned THREADS = 256;
static struct { unsigned x; } threadIdx, blockIdx;
static ucontext_t scheduler, threads[THREADS];

struct Barrier {
  unsigned arrived, round;

  void meet(unsigned members) {
    unsigned mine = round;
    if (++arrived == members) arrived = 0, round++;
    while (round == mine) swapcontext(&threads[threadIdx.x], &scheduler);
  }
};

static Barrier block_barrier, warp_barriers[THREADS / 32];
static void __syncthreads() { block_barrier.meet(THREADS); }

// Every lane's value. Two sets take turns, since a lane may be one exchange ahead of the others.
static const unsigned* exchange(unsigned value) {
  static unsigned values[THREADS / 32][2][32];
  Barrier& barrier = warp_barriers[threadIdx.x / 32];
  unsigned* all = values[threadIdx.x / 32][barrier.round % 2];
  all[threadIdx.x % 32] = value;
  barrier.meet(32);
  return all;
}

static unsigned __shfl_sync(unsigned, unsigned value, unsigned lane) { return exchange(value)[lane]; }
static unsigned __shfl_xor_sync(unsigned, unsigned value, unsigned mask) { return exchange(value)[threadIdx.x % 32 ^ mask]; }
static unsigned __shfl_up_sync(unsigned, unsigned value, unsigned step) {
  unsigned lane = threadIdx.x % 32;
  return exchange(value)[lane >= step ? lane - step : lane];
}
static unsigned __ballot_sync(unsigned, bool value) {
  const unsigned* all = exchange(value);
  unsigned votes = 0;
  for (int lane = 0; lane < 32; lane++) votes |= all[lane] << lane;
  return votes;
}

static unsigned __popc(unsigned word) { return __builtin_popcount(word); }
static unsigned __ffs(unsigned word) { return __builtin_ffs(word); }
static unsigned __byte_perm(unsigned a, unsigned b, unsigned picks) {
  unsigned long long both = (unsigned long long)b << 32 | a;
  unsigned word = 0;
  for (int n = 0; n < 4; n++) word |= unsigned(both >> 8 * (picks >> 4 * n & 7) & 255) << 8 * n;
  return word;
}

template <class F>
static unsigned by_byte(unsigned a, unsigned b, F f) {
  unsigned word = 0;
  for (int at = 0; at < 32; at += 8) word |= (f(a >> at & 255, b >> at & 255) & 255u) << at;
  return word;
}
static unsigned __vsub4(unsigned a, unsigned b) { return by_byte(a, b, [](auto x, auto y) { return x - y; }); }
static unsigned __vmaxu4(unsigned a, unsigned b) { return by_byte(a, b, [](auto x, auto y) { return max(x, y); }); }
static unsigned __vcmpltu4(unsigned a, unsigned b) { return by_byte(a, b, [](auto x, auto y) { return x < y ? 255 : 0; }); }

#include "../kernels/pack.cu"

// Blocks run last first, so that none can rely on what an earlier one wrote.
template <class Parameter>
static void launch(void (*kernel)(Parameter), Parameter parameter, unsigned blocks) {
  static char stacks[THREADS][32 << 10];
  static void (*running)(Parameter);
  static Parameter given;
  static bool ended[THREADS];
  running = kernel, given = parameter;
  for (blockIdx.x = blocks; blockIdx.x--;) {
    for (unsigned n = 0; n < THREADS; n++) {
      getcontext(&threads[n]);
      threads[n].uc_stack = {stacks[n], 0, sizeof stacks[n]};
      threads[n].uc_link = &scheduler;
      makecontext(&threads[n], [] { running(given), ended[threadIdx.x] = true; }, 0);
      ended[n] = false;
    }
    while (std::count(ended, ended + THREADS, false)) {
      for (threadIdx.x = 0; threadIdx.x < THREADS; threadIdx.x++) {
        if (!ended[threadIdx.x]) swapcontext(&scheduler, &threads[threadIdx.x]);
      }
    }
  }
}

int main(int count, char** arguments) {
  std::vector<char> plain(std::istreambuf_iterator<char>(std::cin), {});
  std::vector<std::vector<char>> pieces;
  u32 size, end = 0;
  Job job = {(u64)plain.data(), (u64)&size};
  job.tiles = plain.size() / TILE_BYTES, job.start = atoi(arguments[1]), job.end = atoi(arguments[2]);
  for (int n = 3; n < count; n++, job.count++) {
    job.pieces[job.count] = (u64)pieces.emplace_back(atoi(arguments[n]), 0xA5).data();
    job.ends[job.count] = end += pieces.back().size();
  }

  launch(um_sample, job, 1);
  fwrite(&size, 4, 1, stdout);
  launch(um_measure, job, (job.tiles + 7) / 8);
  launch(um_pack, job, (job.tiles + 7) / 8);
  fwrite(&size, 4, 1, stdout);
  for (auto& piece : pieces) fwrite(piece.data(), 1, piece.size(), stdout);
  std::fill(plain.begin(), plain.end(), 0xEE);
  // The range is cut into two jobs of unequal length.
  Batch batch = {{job, job}, 2, (job.end + 32767) / 32768 - job.start / 32768};
  batch.jobs[0].end = batch.jobs[1].start = job.start + (job.end - job.start) / 3;
  launch(um_unpack, batch, batch.count * batch.blocks_each);
  fwrite(plain.data(), 1, plain.size(), stdout);
}
