// Kernels over the rows of a dataset: k-means and k-NN. Compiled after words.cu, as one unit.
//
// Distances are sums of squared differences in float64, so data far from the origin loses nothing; or
// else 1 less the cosine, for which the host and kmeans_update give every point the length 1 or 0.
// A block compares a tile of TILE rows with a group of GROUP points (centres or queries), SLAB
// columns at a time. Thread t holds the distances of rows t / 8 + 32 i to points t % 8 + 8 j.

constexpr u32 TILE = 128;
constexpr u32 GROUP = 32;
constexpr u32 SLAB = 32;
constexpr u32 NONE = ~0u;

enum Element : u64 { U8, F16, BF16, F32, F64, I8, U16, I16, U32, I32, U64, I64, BOOL };

// Where the lowest number of a bad row goes.
struct Flaws {
  u64 not_finite;
  u64 wrong_prefix;
};

struct Rows {
  const unsigned char* bytes;
  u64 first;  // the number of the row at `bytes`
  u64 count;
  u64 stride;
  u64 prefix;  // 4 if each row starts with its number of columns, or else 0
  u64 columns;
  u64 element;
  u64 cosine;
  Flaws* flaws;
};

// The odd width keeps the rows of one column in different banks.
typedef double Slab[SLAB + 1];

static __device__ double infinity() { return __longlong_as_double(0x7ff0000000000000ll); }

static __device__ u32 at_most(u64 value, u32 limit) { return value < limit ? (u32)value : limit; }

static __device__ double widen(u64 bits, u64 element) {
  const u32 low = (u32)bits;
  switch (element) {
    case U8: case U16: case U32: case BOOL: return low;
    case I8: return (signed char)low;
    case I16: return (short)low;
    case I32: return (int)low;
    case U64: return (double)bits;
    case I64: return (double)(long long)bits;
    case F16: {
      if ((low & 0x7c00) == 0x7c00) return infinity();
      // Moves the fields into a float's places, then corrects the exponent's bias by 2^112.
      const float unscaled = __uint_as_float((low & 0x8000) << 16 | (low & 0x7fff) << 13);
      return unscaled * __uint_as_float(0x77800000);
    }
    case BF16: return __uint_as_float(low << 16);
    case F32: return __uint_as_float(low);
    default: return __longlong_as_double(bits);
  }
}

static __device__ u64 load_unaligned(const unsigned char* at, u32 size) {
  u64 bits = 0;
#pragma unroll 1
  for (u32 i = 0; i < size; i++) bits |= (u64)at[i] << 8 * i;
  return bits;
}

// Fills `to` with `height` rows of `width` elements, and zeros. Loads go out before any is used.
template <u32 HEIGHT, class Bits, Element ELEMENT>
static __device__ void stage(Slab* to, const unsigned char* from, u64 stride, u32 height, u32 width) {
  const u32 column = threadIdx.x % 32, warp = threadIdx.x / 32;
  const u32 rows = column < width ? height : 0;
  from += column * sizeof(Bits);
  if (((u64)from | stride) % sizeof(Bits)) {
#pragma unroll 1
    for (u32 row = warp; row < HEIGHT; row += WARPS)
      to[row][column] = row < rows ? widen(load_unaligned(from + row * stride, sizeof(Bits)), ELEMENT) : 0;
    return;
  }
  from += warp * stride;
  Bits bits[HEIGHT / WARPS];
#pragma unroll
  for (u32 i = 0; i < HEIGHT / WARPS; i++, from += WARPS * stride)
    bits[i] = warp + WARPS * i < rows ? *(const Bits*)from : 0;
#pragma unroll
  for (u32 i = 0; i < HEIGHT / WARPS; i++) to[warp + WARPS * i][column] = widen(bits[i], ELEMENT);
}

// Like `stage`, and slower, for the types that vectors seldom have.
static __device__ void stage_any(Slab* to, const unsigned char* from, u64 stride, u32 height, u32 width,
                                 u32 size, u64 element) {
  const u32 column = threadIdx.x % 32;
#pragma unroll 1
  for (u32 row = threadIdx.x / 32; row < TILE; row += WARPS) {
    const bool exists = row < height && column < width;
    to[row][column] = exists ? widen(load_unaligned(from + row * stride + column * size, size), element) : 0;
  }
}

// Stages the slab at `column` of the tile at row `top`.
static __device__ __forceinline__ void stage_rows(Slab* to, const Rows& r, u64 top, u64 column) {
  const unsigned char* at = r.bytes + top * r.stride + r.prefix;
  const u32 height = at_most(r.count - top, TILE), width = at_most(r.columns - column, SLAB);
  switch (r.element) {
    case U8: stage<TILE, unsigned char, U8>(to, at + column, r.stride, height, width); break;
    case F16: stage<TILE, unsigned short, F16>(to, at + 2 * column, r.stride, height, width); break;
    case BF16: stage<TILE, unsigned short, BF16>(to, at + 2 * column, r.stride, height, width); break;
    case F32: stage<TILE, u32, F32>(to, at + 4 * column, r.stride, height, width); break;
    case F64: stage<TILE, u64, F64>(to, at + 8 * column, r.stride, height, width); break;
    case I8: stage<TILE, unsigned char, I8>(to, at + column, r.stride, height, width); break;
    default: {
      const u32 size = r.element == BOOL ? 1 : 2 << (r.element - U16) / 2;
      stage_any(to, at + size * column, r.stride, height, width, size, r.element);
    }
  }
}

static __device__ void check_prefixes(const Rows& r, u64 top) {
  const u64 row = top + threadIdx.x;
  if (r.prefix && threadIdx.x < TILE && row < r.count &&
      load_unaligned(r.bytes + row * r.stride, 4) != r.columns)
    atomicMin(&r.flaws->wrong_prefix, r.first + row);
}

// Distances from the tile at row `top` to the first `count` (at most GROUP) of `points`.
// `staged` says that `tile` already holds the whole of these rows. For the cosine, `scales` gets the
// factor that gives each row the length 1, unless it is null.
template <bool COSINE>
static __device__ __forceinline__ void measure(double (&distance)[4][4], double* scales, Slab* tile, bool staged,
                                               const Rows& r, u64 top, const double* points, u32 count) {
  __shared__ Slab group[GROUP];
  double squares[4] = {};
#pragma unroll
  for (u32 i = 0; i < 16; i++) distance[i / 4][i % 4] = 0;
  for (u64 column = 0; column < r.columns; column += SLAB) {
    const u32 width = at_most(r.columns - column, SLAB);
    __syncthreads();
    if (!staged) stage_rows(tile, r, top, column);
    stage<GROUP, u64, F64>(group, (const unsigned char*)(points + column), 8 * r.columns, count, width);
    __syncthreads();
    // Columns past the width are zero on both sides, so they may be included.
#pragma unroll 1
    for (u32 start = 0; start < width; start += 4)
#pragma unroll
      for (u32 step = 0; step < 4; step++)
#pragma unroll
        for (u32 i = 0; i < 4; i++)
#pragma unroll
          for (u32 j = 0; j < 4; j++) {
            const u32 c = start + step;
            const double value = tile[threadIdx.x / 8 + 32 * i][c], point = group[threadIdx.x % 8 + 8 * j][c];
            distance[i][j] += COSINE ? value * point : (value - point) * (value - point);
            if (COSINE && j == 0) squares[i] += value * value;
          }
  }
#pragma unroll
  for (u32 i = 0; COSINE && i < 4; i++) {
    const double scale = squares[i] > 0 ? 1 / sqrt(squares[i]) : 0;
    if (scales && threadIdx.x % 8 == 0) scales[threadIdx.x / 8 + 32 * i] = scale;
#pragma unroll
    for (u32 j = 0; j < 4; j++)
      distance[i][j] = squares[i] < infinity() ? fmax(0.0, 1 - distance[i][j] * scale) : infinity();
  }
}

struct Assign {
  Rows rows;
  const double* centres;
  u64 k;
  double* sums;  // for each cluster: the sum of each column, then its count, then its inertia
  u32* labels;   // for each row of the whole table, its cluster; or null
};

// Adds each row to the sums of its nearest centre; for the cosine, at the length 1.
template <bool COSINE>
static __device__ __forceinline__ void assign(const Assign& a) {
  __shared__ Slab tile[TILE];
  __shared__ double least[TILE], scales[COSINE ? TILE : 1];
  __shared__ u32 label[TILE], next[TILE], head[THREADS];
  const Rows& r = a.rows;
  const bool narrow = r.columns <= SLAB;
  const u32 lane = threadIdx.x % 32;

  for (u64 top = (u64)blockIdx.x * TILE; top < r.count; top += (u64)gridDim.x * TILE) {
    check_prefixes(r, top);
    double best[4] = {infinity(), infinity(), infinity(), infinity()};
    u32 nearest[4] = {NONE, NONE, NONE, NONE};
    for (u64 base = 0; base < a.k; base += GROUP) {
      double distance[4][4];
      const u32 count = at_most(a.k - base, GROUP);
      measure<COSINE>(distance, scales, tile, narrow && base, r, top, a.centres + base * r.columns, count);
#pragma unroll
      for (u32 i = 0; i < 4; i++)
#pragma unroll
        for (u32 j = 0; j < 4; j++) {
          const u32 centre = threadIdx.x % 8 + 8 * j;
          if (centre < count && distance[i][j] < best[i])
            best[i] = distance[i][j], nearest[i] = (u32)base + centre;
        }
    }
#pragma unroll
    for (u32 i = 0; i < 4; i++) {
#pragma unroll
      for (u32 step = 4; step; step >>= 1) {
        const double other = __shfl_xor_sync(~0u, best[i], step);
        const u32 centre = __shfl_xor_sync(~0u, nearest[i], step);
        if (other < best[i] || (other == best[i] && centre < nearest[i]))
          best[i] = other, nearest[i] = centre;
      }
      const u32 row = threadIdx.x / 8 + 32 * i;
      if (threadIdx.x % 8 == 0) {
        const bool exists = top + row < r.count;
        if (exists && nearest[i] == NONE) atomicMin(&r.flaws->not_finite, r.first + top + row);
        label[row] = exists ? nearest[i] : NONE;
        least[row] = best[i];
        if (exists && a.labels) a.labels[r.first + top + row] = nearest[i];
      }
    }

    // The rows of each cluster are chained and summed here, so global memory sees one atomic for
    // each cluster and column of the tile, not one for each element.
    for (u64 base = 0; base < a.k; base += THREADS) {
      const u32 clusters = at_most(a.k - base, THREADS);
      __syncthreads();
      head[threadIdx.x] = NONE;
      __syncthreads();
      const bool mine = threadIdx.x < TILE && label[threadIdx.x] - base < clusters;
      if (mine) next[threadIdx.x] = atomicExch(&head[label[threadIdx.x] - base], threadIdx.x);
      if (!__syncthreads_or(mine)) continue;
      for (u64 column = 0; column < r.columns; column += SLAB) {
        if (!narrow) {
          __syncthreads();
          stage_rows(tile, r, top, column);
          __syncthreads();
        }
        for (u32 cluster = threadIdx.x / 32; cluster < clusters; cluster += WARPS) {
          double sum = 0, inertia = 0;
          u32 members = 0;
          for (u32 row = head[cluster]; row != NONE; row = next[row])
            sum += tile[row][lane] * (COSINE ? scales[row] : 1), inertia += least[row], members++;
          if (!members) continue;
          double* sums = a.sums + (base + cluster) * (r.columns + 2);
          if (column + lane < r.columns) atomicAdd(sums + column + lane, sum);
          if (column == 0 && lane < 2) atomicAdd(sums + r.columns + lane, lane ? inertia : (double)members);
        }
      }
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 2) kmeans_assign(Assign a) { assign<false>(a); }
extern "C" __global__ void __launch_bounds__(THREADS, 2) kmeans_assign_cosine(Assign a) { assign<true>(a); }

struct Update {
  double* centres;
  u64 k;
  u64 columns;
  double* sums;
  u64 cosine;
};

// Moves each centre that has rows to their mean, or for the cosine to its direction, and clears the sums.
extern "C" __global__ void __launch_bounds__(THREADS) kmeans_update(Update a) {
  for (u64 cluster = blockIdx.x; cluster < a.k; cluster += gridDim.x) {
    double* sums = a.sums + cluster * (a.columns + 2);
    double divisor = sums[a.columns];
    if (a.cosine) {
      divisor = 0;
      for (u64 column = 0; column < a.columns; column++) divisor += sums[column] * sums[column];
      divisor = sqrt(divisor);
    }
    __syncthreads();
    for (u64 column = threadIdx.x; column < a.columns + 2; column += THREADS) {
      if (divisor > 0 && column < a.columns) a.centres[cluster * a.columns + column] = sums[column] / divisor;
      sums[column] = 0;
    }
  }
}

struct Distances {
  Rows rows;
  const double* queries;
  u64 query_count;
  double* out;  // for each query, its distance to each row
};

template <bool COSINE>
static __device__ __forceinline__ void distances(const Distances& a) {
  __shared__ Slab tile[TILE];
  const Rows& r = a.rows;
  const u64 groups = (a.query_count + GROUP - 1) / GROUP, tiles = (r.count + TILE - 1) / TILE;
  for (u64 piece = blockIdx.x; piece < groups * tiles; piece += gridDim.x) {
    const u64 top = piece / groups * TILE, base = piece % groups * GROUP;
    if (base == 0) check_prefixes(r, top);
    double distance[4][4];
    const u32 count = at_most(a.query_count - base, GROUP);
    measure<COSINE>(distance, nullptr, tile, false, r, top, a.queries + base * r.columns, count);
#pragma unroll
    for (u32 i = 0; i < 4; i++)
#pragma unroll
      for (u32 j = 0; j < 4; j++) {
        const u64 row = top + threadIdx.x / 8 + 32 * i, query = base + threadIdx.x % 8 + 8 * j;
        if (row >= r.count || query >= a.query_count) continue;
        if (!(distance[i][j] < infinity())) atomicMin(&r.flaws->not_finite, r.first + row);
        a.out[query * r.count + row] = distance[i][j];
      }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 2) knn_distances(Distances a) { distances<false>(a); }
extern "C" __global__ void __launch_bounds__(THREADS, 2) knn_distances_cosine(Distances a) { distances<true>(a); }

struct Neighbor {
  double distance;
  u64 row;
};

struct Select {
  const double* distances;  // as knn_distances wrote them
  u64 first;                // above every row that `nearest` holds
  u64 count;
  u64 query_count;
  u64 k;
  Neighbor* nearest;  // for each query, k of them in order; infinitely far where there is none yet
};

// Merges rows into each query's list, THREADS at a time. Every entry works out its own new place.
extern "C" __global__ void __launch_bounds__(THREADS) knn_select(Select a) {
  __shared__ double entering[THREADS];
  for (u64 query = blockIdx.x; query < a.query_count; query += gridDim.x) {
    Neighbor* list = a.nearest + query * a.k;
    for (u64 start = 0; start < a.count; start += THREADS) {
      const u64 row = start + threadIdx.x;
      const double mine = row < a.count ? a.distances[query * a.count + row] : infinity();
      const bool enters = mine < list[a.k - 1].distance;
      entering[threadIdx.x] = enters ? mine : infinity();
      if (!__syncthreads_or(enters)) continue;

      u64 place = 0;
      if (enters) {
        for (u64 end = a.k; place < end;) {
          const u64 middle = (place + end) / 2;
          if (list[middle].distance <= mine) place = middle + 1;
          else end = middle;
        }
#pragma unroll 4
        for (u32 i = 0; i < THREADS; i++)
          place += entering[i] < mine || (entering[i] == mine && i < threadIdx.x);
      }
      // Old entries only move back, so going from the back overwrites none before it is read.
      for (u64 end = a.k; end; end -= at_most(end, THREADS)) {
        Neighbor old = {0, 0};
        u64 moved = a.k;
        if (threadIdx.x < end) {
          moved = end - 1 - threadIdx.x;
          old = list[moved];
#pragma unroll 4
          for (u32 i = 0; i < THREADS; i++) moved += entering[i] < old.distance;
        }
        __syncthreads();
        if (moved < a.k) list[moved] = old;
      }
      if (enters && place < a.k) list[place] = {mine, a.first + row};
      __syncthreads();
    }
  }
}
