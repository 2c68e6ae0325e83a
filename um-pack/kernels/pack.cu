// The packed format of src/lib.rs, with the same bytes as src/page.rs and src/plane.rs.
//
// A warp has a tile, and a block a group. A lane holds 8 words of each of its tile's 4 planes.
// tests/emulation.cpp compiles this file for the CPU.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

constexpr u32 ALL_LANES = 0xffffffff, ONES = 0x01010101, MAGIC = 0x01504d55;
constexpr u32 TILE_BYTES = 4096, PLANE_BYTES = 1024, ROW_BYTES = 128, HEADER_BYTES = 16;
constexpr u32 GROUP_TILES = 8, ROWS = 8, SAMPLE_ROWS = 2, SAMPLE_TILES = 32;
constexpr u32 NARROW = 3, WIDE = 6, WIDE_HEADROOM = 10;

struct Job {
  u64 plain, size, pieces[8];
  u32 ends[8], tiles, start, end, count;
};

struct Batch {
  Job jobs[8];
  u32 count, blocks_each;
};

typedef u32 Plane[ROWS];

#define INLINE static __device__ __forceinline__

INLINE u32 lane() { return threadIdx.x % 32; }
INLINE u32 warp() { return threadIdx.x / 32; }

INLINE u32 warp_sum(u32 value) {
#pragma unroll
  for (u32 step = 16; step; step /= 2) value += __shfl_xor_sync(ALL_LANES, value, step);
  return value;
}

// The sum over this lane and the earlier ones.
INLINE u32 warp_scan(u32 value) {
#pragma unroll
  for (u32 step = 1; step < 32; step *= 2) {
    u32 earlier = __shfl_up_sync(ALL_LANES, value, step);
    if (lane() >= step) value += earlier;
  }
  return value;
}

// The sum of one value from each warp. A kernel calls it once, with all of its threads.
INLINE u32 block_sum(u32 of_warp) {
  __shared__ u32 parts[GROUP_TILES];
  if (lane() == 0) parts[warp()] = of_warp;
  __syncthreads();
  u32 sum = 0;
  for (u32 n = 0; n < GROUP_TILES; n++) sum += parts[n];
  return sum;
}

// The directory, which lies in the first piece.

INLINE u32 groups_of(const Job& job) { return (job.tiles + GROUP_TILES - 1) / GROUP_TILES; }
INLINE u32 directory_bytes(const Job& job) { return (HEADER_BYTES + 72 * groups_of(job) + 15) & ~15u; }
INLINE u16* entries(const Job& job, u32 group) { return (u16*)(job.pieces[0] + HEADER_BYTES) + 32 * group; }
INLINE u32* size_and_start(const Job& job, u32 group) { return (u32*)entries(job, groups_of(job)) + 2 * group; }

INLINE u32 form_of(u32 base, u32 bytes, u32 width) { return base | bytes / 16 << 8 | (width == WIDE) << 15; }
INLINE u32 base_of(u32 form) { return form & 255; }
INLINE u32 bytes_of(u32 form) { return (form >> 8 & 127) * 16; }
INLINE u32 width_of(u32 form) { return form >> 15 ? WIDE : NARROW; }

// Finding the bytes of a packed page.

// A copy of the job's pieces. Indexing a parameter would copy it to each thread's local memory.
__shared__ u64 origins[8];
__shared__ u32 ends[8];

// A kernel calls it with all of its threads.
INLINE void share_pieces(const Job& job) {
  if (threadIdx.x == 0) {
#pragma unroll
    for (u32 n = 0; n < 8; n++) {
      origins[n] = job.pieces[n] - (n ? job.ends[n - 1] : 0);
      ends[n] = n + 1 < job.count ? job.ends[n] : 0xffffffff;
    }
  }
  __syncthreads();
}

// One piece, kept at hand since nearly every tile lies in one.
struct Cursor {
  u64 origin;
  u32 end;
};

INLINE Cursor seek(u32 offset) {
  u32 piece = 0;
#pragma unroll 1
  while (offset >= ends[piece]) piece++;
  return {origins[piece], ends[piece]};
}

// The address of a byte that is not before the one that the cursor was made for.
INLINE u64 find(Cursor cursor, u32 offset) {
  return (offset < cursor.end ? cursor.origin : seek(offset).origin) + offset;
}

// Between words and planes.

INLINE uint4 transpose(u32 a, u32 b, u32 c, u32 d) {
  u32 ab_low = __byte_perm(a, b, 0x5140), ab_high = __byte_perm(a, b, 0x7362);
  u32 cd_low = __byte_perm(c, d, 0x5140), cd_high = __byte_perm(c, d, 0x7362);
  return {__byte_perm(ab_low, cd_low, 0x5410), __byte_perm(ab_low, cd_low, 0x7632),
          __byte_perm(ab_high, cd_high, 0x5410), __byte_perm(ab_high, cd_high, 0x7632)};
}

INLINE u32 rotate(u32 word, u32 left) { return word << left | word >> (32 - left); }

INLINE void load_tile(const Job& job, u32 tile, Plane (&planes)[4]) {
  const uint4* words = (const uint4*)(job.plain + tile * TILE_BYTES) + lane();
#pragma unroll
  for (u32 row = 0; row < ROWS; row++) {
    uint4 w = words[32 * row];
    uint4 p = transpose(rotate(w.x, 1), rotate(w.y, 1), rotate(w.z, 1), rotate(w.w, 1));
    planes[0][row] = p.x, planes[1][row] = p.y, planes[2][row] = p.z, planes[3][row] = p.w;
  }
}

// Stores the bytes of a tile that lie in the job's range, and no others.
INLINE void store_tile(const Job& job, u32 tile, const Plane (&planes)[4]) {
#pragma unroll
  for (u32 row = 0; row < ROWS; row++) {
    uint4 w = transpose(planes[0][row], planes[1][row], planes[2][row], planes[3][row]);
    w = {rotate(w.x, 31), rotate(w.y, 31), rotate(w.z, 31), rotate(w.w, 31)};
    u32 first = tile * TILE_BYTES + 16 * (32 * row + lane());
    if (first >= job.start && first + 16 <= job.end) {
      *(uint4*)(job.plain + first) = w;
      continue;
    }
#pragma unroll 1
    for (u32 at = max(first, job.start); at < min(first + 16, job.end); at++) {
      u32 word = at & 8 ? (at & 4 ? w.w : w.z) : (at & 4 ? w.y : w.x);
      *(u8*)(job.plain + at) = word >> 8 * (at % 4);
    }
  }
}

// Choosing a plane's form.

// The codes of four bytes.
INLINE u32 codes_of(u32 word, u32 base, u32 width) {
  u32 codes = __vsub4(word, base * ONES);
  return codes & __vcmpltu4(codes, ONES << width);
}

// How many bytes of the lane's first rows escape.
template <u32 COUNT>
INLINE u32 escapes(const Plane& plane, u32 base, u32 width) {
  u32 coded = 0;
#pragma unroll
  for (u32 row = 0; row < COUNT; row++) coded |= ((codes_of(plane[row], base, width) + 127 * ONES) & 128 * ONES) >> row;
  return 4 * COUNT - __popc(coded);
}

INLINE u32 base_below(u32 top, u32 width) { return max(min(top, 255u), (1u << width) - 1) - ((1u << width) - 1); }

INLINE u32 better(const Plane& plane, u32 best, u32 base, u32 width) {
  if (width * ROW_BYTES >= bytes_of(best)) return best;
  u32 bytes = width * ROW_BYTES + ((warp_sum(escapes<ROWS>(plane, base, width)) + 15) & ~15u);
  return bytes < bytes_of(best) ? form_of(base, bytes, width) : best;
}

INLINE u32 choose(const Plane& plane, u32 position) {
  u32 first = __shfl_sync(ALL_LANES, plane[0], 0) & 255, differences = 0;
#pragma unroll
  for (u32 row = 0; row < ROWS; row++) differences |= plane[row] ^ first * ONES;
  if (!__ballot_sync(ALL_LANES, differences != 0)) return form_of(first, 0, NARROW);
  u32 best = form_of(0, PLANE_BYTES, NARROW);
  if (position % 2 == 0) return best;

  u32 four = __vmaxu4(plane[0], plane[1]);
  u32 largest = max(max(four & 255, four >> 8 & 255), max(four >> 16 & 255, four >> 24));
  u32 half = __popc(__ballot_sync(ALL_LANES, largest != 0)) / 2, top = 0;
#pragma unroll
  for (u32 bit = 128; bit; bit /= 2) {
    if (__popc(__ballot_sync(ALL_LANES, largest >= (top | bit))) > half) top |= bit;
  }

  // Three counts of at most 256 share one sum.
  u32 counts = 0;
#pragma unroll
  for (u32 n = 0; n < 3; n++) counts |= escapes<SAMPLE_ROWS>(plane, base_below(top + n, NARROW), NARROW) << 10 * n;
  counts = warp_sum(counts);
  u32 low = counts & 1023, middle = counts >> 10 & 1023, high = counts >> 20;
  u32 headroom = high < min(low, middle) ? 2 : low < middle ? 0 : 1;

  best = better(plane, best, base_below(top + headroom, NARROW), NARROW);
  return better(plane, best, base_below(top + WIDE_HEADROOM, WIDE), WIDE);
}

// Writing and reading a plane.

// Where the lane's first escaped byte is, given the bits of its bytes that have a code.
INLINE u32 first_escape(u32 offset, u32 width, u32 coded) {
  return offset + width * ROW_BYTES + warp_scan(__popc(~coded)) - __popc(~coded);
}

INLINE void write_plane(Cursor cursor, u32 offset, u32 form, u32 position, const Plane& plane) {
  if (bytes_of(form) == 0) return;
  if (position % 2 == 0 || bytes_of(form) == PLANE_BYTES) {
    *(uint4*)find(cursor, offset + 16 * lane()) = {plane[0], plane[1], plane[2], plane[3]};
    *(uint4*)find(cursor, offset + 16 * (32 + lane())) = {plane[4], plane[5], plane[6], plane[7]};
    return;
  }
  u32 width = width_of(form), coded = 0, codes[ROWS];
#pragma unroll
  for (u32 row = 0; row < ROWS; row++) codes[row] = codes_of(plane[row], base_of(form), width);
#pragma unroll 1
  for (u32 b = 0; b < width; b++) {
    u32 bits = 0;
#pragma unroll
    for (u32 row = 0; row < ROWS; row++) bits |= (codes[row] >> b & ONES) << row;
    *(u32*)find(cursor, offset + b * ROW_BYTES + 4 * lane()) = bits;
    coded |= bits;
  }
  u32 at = first_escape(offset, width, coded);
#pragma unroll
  for (u32 row = 0; row < ROWS; row++) {
#pragma unroll 1
    for (u32 left = ~coded >> row & ONES; left; left &= left - 1) {
      *(u8*)find(cursor, at++) = plane[row] >> (__ffs(left) - 1);
    }
  }
  at = __shfl_sync(ALL_LANES, at, 31) + lane();
  if (at < offset + bytes_of(form)) *(u8*)find(cursor, at) = 0;
}

// Starts the loads of a plane. Those of all four are under way before any is decoded.
INLINE void fetch_plane(Cursor cursor, u32 offset, u32 form, u32 position, Plane& plane) {
  if (bytes_of(form) == PLANE_BYTES) {
    uint4 a = *(const uint4*)find(cursor, offset + 16 * lane());
    uint4 b = *(const uint4*)find(cursor, offset + 16 * (32 + lane()));
    plane[0] = a.x, plane[1] = a.y, plane[2] = a.z, plane[3] = a.w;
    plane[4] = b.x, plane[5] = b.y, plane[6] = b.z, plane[7] = b.w;
  } else if (position % 2 == 0 || bytes_of(form) == 0) {
#pragma unroll
    for (u32 row = 0; row < ROWS; row++) plane[row] = base_of(form) * ONES;
  } else {
#pragma unroll
    for (u32 b = 0; b < ROWS; b++) {
      plane[b] = b < width_of(form) ? *(const u32*)find(cursor, offset + b * ROW_BYTES + 4 * lane()) : 0;
    }
  }
}

// Turns the words of code bits that `fetch_plane` left into bytes.
INLINE void decode_plane(Cursor cursor, u32 offset, u32 form, Plane& plane) {
  if (bytes_of(form) % PLANE_BYTES == 0) return;
  u32 bits[WIDE], coded = 0;
#pragma unroll
  for (u32 b = 0; b < WIDE; b++) coded |= bits[b] = plane[b];
#pragma unroll
  for (u32 row = 0; row < ROWS; row++) {
    plane[row] = base_of(form) * ONES;
#pragma unroll
    for (u32 b = 0; b < NARROW; b++) plane[row] += (bits[b] >> row & ONES) << b;
  }
  if (width_of(form) == WIDE) {
#pragma unroll
    for (u32 row = 0; row < ROWS; row++) {
#pragma unroll
      for (u32 b = NARROW; b < WIDE; b++) plane[row] += (bits[b] >> row & ONES) << b;
    }
  }
  u32 at = first_escape(offset, width_of(form), coded);
#pragma unroll
  for (u32 row = 0; row < ROWS; row++) {
#pragma unroll 1
    for (u32 left = ~coded >> row & ONES; left; left &= left - 1) {
      // An escaped byte holds the base so far.
      plane[row] ^= (*(const u8*)find(cursor, at++) ^ base_of(form)) << (__ffs(left) - 1);
    }
  }
}

// The forms and the offsets of the planes of the warp's tile, in a group that starts at `start`.
INLINE void locate_planes(const Job& job, u32 group, u32 start, u32 (&forms)[4], u32 (&offsets)[4]) {
  u32 form = entries(job, group)[lane()];
  u32 offset = start + warp_scan(bytes_of(form)) - bytes_of(form);
#pragma unroll
  for (u32 p = 0; p < 4; p++) {
    forms[p] = __shfl_sync(ALL_LANES, form, 4 * warp() + p);
    offsets[p] = __shfl_sync(ALL_LANES, offset, 4 * warp() + p);
  }
}

extern "C" __global__ void __launch_bounds__(256) um_sample(const Job job) {
  u32 count = min(job.tiles, SAMPLE_TILES), bytes = 0;
#pragma unroll 1
  for (u32 n = warp(); n < count; n += GROUP_TILES) {
    Plane planes[4];
    load_tile(job, n * job.tiles / count, planes);
#pragma unroll
    for (u32 p = 0; p < 4; p++) bytes += bytes_of(choose(planes[p], p));
  }
  bytes = block_sum(bytes);
  if (threadIdx.x == 0) *(u32*)job.size = directory_bytes(job) + (u32)((u64)bytes * job.tiles / count);
}

extern "C" __global__ void __launch_bounds__(256) um_measure(const Job job) {
  u32 group = blockIdx.x, tile = group * GROUP_TILES + warp(), forms[4] = {}, bytes = 0;
  if (tile < job.tiles) {
    Plane planes[4];
    load_tile(job, tile, planes);
#pragma unroll
    for (u32 p = 0; p < 4; p++) bytes += bytes_of(forms[p] = choose(planes[p], p));
  }
  if (lane() < 2) ((u32*)entries(job, group))[2 * warp() + lane()] = lane() ? forms[2] | forms[3] << 16 : forms[0] | forms[1] << 16;
  bytes = block_sum(bytes);
  if (threadIdx.x == 0) size_and_start(job, group)[0] = bytes;
}

extern "C" __global__ void __launch_bounds__(256) um_pack(const Job job) {
  u32 group = blockIdx.x, tile = group * GROUP_TILES + warp(), earlier = 0;
  share_pieces(job);
#pragma unroll 2
  for (u32 n = threadIdx.x; n < group; n += 256) earlier += size_and_start(job, n)[0];
  Plane planes[4];
  load_tile(job, min(tile, job.tiles - 1), planes);
  u32 start = directory_bytes(job) + block_sum(warp_sum(earlier));
  if (threadIdx.x == 0) {
    u32* own = size_and_start(job, group);
    own[1] = start;
    if (group + 1 == groups_of(job)) {
      if (group % 2 == 0) own[2] = own[3] = 0;
      *(uint4*)job.pieces[0] = {MAGIC, job.tiles, start + own[0], 0};
      *(u32*)job.size = start + own[0];
    }
  }
  // The entries of a missing tile are zeros, so it writes nothing.
  u32 forms[4], offsets[4];
  locate_planes(job, group, start, forms, offsets);
  Cursor cursor = seek(offsets[0]);
#pragma unroll
  for (u32 p = 0; p < 4; p++) write_plane(cursor, offsets[p], forms[p], p, planes[p]);
}

extern "C" __global__ void __launch_bounds__(256) um_unpack(const Batch batch) {
  const Job& job = batch.jobs[blockIdx.x / batch.blocks_each];
  u32 group = job.start / (GROUP_TILES * TILE_BYTES) + blockIdx.x % batch.blocks_each, tile = group * GROUP_TILES + warp();
  share_pieces(job);
  if ((tile + 1) * TILE_BYTES <= job.start || tile * TILE_BYTES >= job.end) return;
  u32 forms[4], offsets[4];
  locate_planes(job, group, size_and_start(job, group)[1], forms, offsets);
  Cursor cursor = seek(offsets[0]);
  Plane planes[4];
#pragma unroll
  for (u32 p = 0; p < 4; p++) fetch_plane(cursor, offsets[p], forms[p], p, planes[p]);
#pragma unroll
  for (u32 p = 1; p < 4; p += 2) decode_plane(cursor, offsets[p], forms[p], planes[p]);
  store_tile(job, tile, planes);
}
