// The kernels of bfs and stencil. The conventions are those of words.cu.

constexpr u32 UNSEEN = ~0u;
constexpr u32 TILE_EDGES = 1024;

// A search's state. Edges are stored by their source, and cut into tiles, and chunks of whole tiles.
struct Search {
  const u64* offsets;  // each vertex's first edge, and then the number of edges
  const u32* owners;   // the source of each tile's first edge, and then the last vertex
  u32* levels;
  unsigned char* tiles;   // for even levels and then odd ones: whether each tile has frontier edges
  unsigned char* chunks;  // whether each chunk has edges of the next level
  u64 vertex_count;
  u64 tile_count;
  u64 chunk_tiles;
  u64 chunk_count;
};

// Threads that discover one vertex at once all write the same values.
static __device__ void discover(const Search& s, u32 vertex, u32 level) {
  s.levels[vertex] = level;
  const u64 first = s.offsets[vertex], end = s.offsets[vertex + 1ull];
  if (first == end) return;
  for (u64 tile = first / TILE_EDGES; tile * TILE_EDGES < end; tile++) {
    unsigned char* marked = s.tiles + level % 2 * s.tile_count + tile;
    if (*marked) continue;
    *marked = 1;
    unsigned char* chunk = s.chunks + tile / s.chunk_tiles;
    if (!*chunk) *chunk = 1;
  }
}

struct Start {
  Search search;
  u64 source;
};

extern "C" __global__ void __launch_bounds__(THREADS) bfs_start(Start a) {
  const u64 step = (u64)gridDim.x * THREADS;
  for (u64 vertex = (u64)blockIdx.x * THREADS + threadIdx.x; vertex < a.search.vertex_count; vertex += step) {
    if (vertex == a.source) discover(a.search, (u32)vertex, 0);
    else a.search.levels[vertex] = UNSEEN;
  }
}

struct Expand {
  Search search;
  const u32* targets;  // of the edges `first` to `first + count`; `first` starts a tile
  u64 first;
  u64 count;
  u64 level;
};

// A warp takes a tile, so that a hub is shared out like any other vertex. It works out which of the
// tile's edges leave the frontier, and reads those in aligned lines of 128 bytes, in address order,
// which is what host memory serves fastest.
extern "C" __global__ void __launch_bounds__(THREADS, 4) bfs_expand(Expand a) {
  constexpr u32 IN_FLIGHT = 4;
  __shared__ u32 lines_of_warp[WARPS][32];
  u32* lines = lines_of_warp[threadIdx.x / 32];
  const Search& s = a.search;
  const u32 lane = threadIdx.x % 32, level = (u32)a.level;
  const u64 end = a.first + a.count, step = (u64)gridDim.x * WARPS;
  for (u64 tile = a.first / TILE_EDGES + (u64)blockIdx.x * WARPS + threadIdx.x / 32; tile * TILE_EDGES < end; tile += step) {
    unsigned char* marked = s.tiles + level % 2 * s.tile_count + tile;
    if (!__any_sync(~0u, *marked)) continue;
    lines[lane] = 0;
    __syncwarp();
    if (lane == 0) *marked = 0;

    const u64 base = tile * TILE_EDGES, last = s.owners[tile + 1];
    for (u64 vertex = (u64)s.owners[tile] + lane; vertex <= last; vertex += 32) {
      if (s.levels[vertex] != level) continue;
      const u64 to = min(s.offsets[vertex + 1], base + TILE_EDGES);
      for (u64 edge = max(s.offsets[vertex], base); edge < to; edge = edge / 32 * 32 + 32) {
        const u32 bits = (u32)min(to - edge, 32ull);
        atomicOr(lines + (edge - base) / 32, (~0u >> (32 - bits)) << (edge % 32));
      }
    }
    __syncwarp();

    const u32* targets = a.targets + (base - a.first) + lane;
    for (u32 line = 0; line < 32; line += IN_FLIGHT) {
      u32 target[IN_FLIGHT];
      bool fresh[IN_FLIGHT];
#pragma unroll
      for (u32 i = 0; i < IN_FLIGHT; i++)
        target[i] = lines[line + i] >> lane & 1 ? targets[32 * (line + i)] : UNSEEN;
#pragma unroll
      for (u32 i = 0; i < IN_FLIGHT; i++) fresh[i] = target[i] != UNSEEN && s.levels[target[i]] == UNSEEN;
#pragma unroll
      for (u32 i = 0; i < IN_FLIGHT; i++)
        if (fresh[i]) discover(s, target[i], level + 1);
    }
    __syncwarp();
  }
}

struct Relax {
  float* cells;  // the row before the first that is relaxed
  u64 rows;      // how many are relaxed; one more follows them
  u64 width;
  u64 column;    // 1 or 2: the first cell of the first row; the next row starts at the other
};

// A block takes one cell in two of a stretch of a row.
extern "C" __global__ void __launch_bounds__(THREADS) stencil_relax(Relax a) {
  constexpr u32 STRETCH = 8 * THREADS;
  const u64 across = (a.width + STRETCH - 1) / STRETCH;
  for (u64 piece = blockIdx.x; piece < a.rows * across; piece += gridDim.x) {
    const u64 row = piece / across;
    const u64 first = piece % across * STRETCH + 2 * threadIdx.x + 1 + (a.column - 1 + row) % 2;
    float* cells = a.cells + (row + 1) * a.width;
    float mean[4];
#pragma unroll
    for (u32 i = 0; i < 4; i++) {
      const u64 at = first + i * 2 * THREADS;
      const float* cell = cells + at;
      if (at + 1 < a.width) mean[i] = ((*(cell - a.width) + cell[a.width]) + (cell[-1] + cell[1])) * 0.25f;
    }
#pragma unroll
    for (u32 i = 0; i < 4; i++) {
      const u64 at = first + i * 2 * THREADS;
      if (at + 1 < a.width) cells[at] = mean[i];
    }
  }
}
