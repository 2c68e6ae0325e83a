// Memory that a kernel reaches through a texture, a surface or a tensor map.
#include "harness.cuh"

namespace {

struct Texture : Owned<cudaTextureObject_t, cudaDestroyTextureObject> {
  explicit Texture(const cudaResourceDesc &resource) {
    cudaTextureDesc sampling{};
    OK(cudaCreateTextureObject(&handle, &resource, &sampling, nullptr));
  }
};

cudaResourceDesc linear(Word *words) {
  cudaResourceDesc resource{cudaResourceTypeLinear};
  resource.res.linear = {words, cudaCreateChannelDesc<Word>(), BYTES};
  return resource;
}

__global__ void fetch_linear(Word *to, cudaTextureObject_t from) {
  FOR_EACH(i, WORDS) to[i] = tex1Dfetch<Word>(from, i);
}

__global__ void fetch_listed(Word *to, const cudaTextureObject_t *from) {
  FOR_EACH(i, WORDS) to[i] = tex1Dfetch<Word>(*from, i);
}

__global__ void fetch_pitched(Word *to, cudaTextureObject_t from) {
  FOR_EACH(i, WORDS) to[i] = tex2D<Word>(from, i % WIDTH + 0.5f, i / WIDTH + 0.5f);
}

__global__ void paint(cudaSurfaceObject_t to, const Word *from) {
  FOR_EACH(i, WORDS) surf2Dwrite(from[i], to, i % WIDTH * sizeof(Word), i / WIDTH);
}

constexpr unsigned TILE = 32;

// Copies this block's tile by way of shared memory. Tensor maps need compute capability 9.
__device__ void copy_tile(Word *to, const CUtensorMap *map) {
#if __CUDA_ARCH__ >= 900
  __shared__ alignas(128) Word tile[TILE][TILE];
  __shared__ uint64_t arrivals;
  unsigned barrier = __cvta_generic_to_shared(&arrivals), target = __cvta_generic_to_shared(tile);
  unsigned x = blockIdx.x * TILE, y = blockIdx.y * TILE;
  if (threadIdx.x == 0 && threadIdx.y == 0) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(barrier) : "memory");
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier),
                 "r"(unsigned(sizeof tile)) : "memory");
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%2, %3}], [%4];" ::"r"(target), "l"(map), "r"(x), "r"(y), "r"(barrier)
                 : "memory");
  }
  __syncthreads();
  for (unsigned done = 0; !done;) {
    asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], 0;"
                 " selp.u32 %0, 1, 0, p; }" : "=r"(done) : "r"(barrier) : "memory");
  }
  to[(y + threadIdx.y) * WIDTH + x + threadIdx.x] = tile[threadIdx.y][threadIdx.x];
#endif
}

__global__ void copy_by_argument(Word *to, const __grid_constant__ CUtensorMap map) { copy_tile(to, &map); }

__global__ void copy_by_stored_map(Word *to, const CUtensorMap *map) {
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.proxy.tensormap::generic.acquire.sys [%0], 128;" ::"l"(map) : "memory");
#endif
  copy_tile(to, map);
}

// Runs `copy(to, map)` with a new map, and again after the map has been pointed elsewhere.
template <class Copy> void check_tensor_map(Copy copy) {
  auto all = buffers(3);
  CUtensorMap map;
  cuuint64_t size[] = {WIDTH, HEIGHT}, pitch[] = {ROW};
  cuuint32_t box[] = {TILE, TILE}, steps[] = {1, 1};
  OK(DRIVER(cuTensorMapEncodeTiled)(&map, CU_TENSOR_MAP_DATA_TYPE_UINT32, 2, all[1], size, pitch, box,
                                    steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_NONE,
                                    CU_TENSOR_MAP_L2_PROMOTION_NONE, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE));
  for (Word from : {1, 2}) {
    churn();
    if (from == 2) OK(DRIVER(cuTensorMapReplaceAddress)(&map, all[2]));
    copy(all[0].handle, map);
    OK(cudaGetLastError());
    EXPECT(read(all[0]), noise(from, i));
  }
}

const dim3 TILES(WIDTH / TILE, HEIGHT / TILE), CELLS(TILE, TILE);

}  // namespace

PROGRAM(texture_linear) {
  Buffer to(1), early(2), late(3);
  Texture made_early(linear(early));
  churn();
  Texture made_late(linear(late));
  launch(fetch_linear, 0, to, made_early);
  EXPECT(read(to), noise(2, i));
  churn();
  launch(fetch_linear, 0, to, made_late);
  EXPECT(read(to), noise(3, i));
}

PROGRAM(texture_in_memory) {
  Buffer to(1), from(2), list(3, 2);
  Texture texture(linear(from));
  OK(cudaMemcpy(list, &texture.handle, sizeof texture.handle, cudaMemcpyHostToDevice));
  churn();
  launch(fetch_listed, 0, to, reinterpret_cast<cudaTextureObject_t *>(list.handle));
  EXPECT(read(to), noise(2, i));
}

PROGRAM(texture_pitched) {
  Buffer to(1), from(2);
  cudaResourceDesc resource{cudaResourceTypePitch2D};
  resource.res.pitch2D = {from, cudaCreateChannelDesc<Word>(), WIDTH, HEIGHT, ROW};
  Texture texture(resource);
  churn();
  launch(fetch_pitched, 0, to, texture);
  EXPECT(read(to), noise(2, i));
}

PROGRAM(surface) {
  Buffer to(1), from(2);
  auto format = cudaCreateChannelDesc<Word>();
  Owned<cudaArray_t, cudaFreeArray> array;
  OK(cudaMallocArray(&array.handle, &format, WIDTH, HEIGHT, cudaArraySurfaceLoadStore));
  cudaResourceDesc resource{cudaResourceTypeArray};
  resource.res.array.array = array;
  Owned<cudaSurfaceObject_t, cudaDestroySurfaceObject> canvas;
  OK(cudaCreateSurfaceObject(&canvas.handle, &resource));
  Texture texture(resource);
  churn();
  launch(paint, 0, canvas, from);
  churn();
  launch(fetch_pitched, 0, to, texture);
  EXPECT(read(to), noise(2, i));
}

PROGRAM(tensor_map_argument) {
  check_tensor_map([](Word *to, const CUtensorMap &map) { copy_by_argument<<<TILES, CELLS>>>(to, map); });
}

PROGRAM(tensor_map_in_memory) {
  Owned<CUtensorMap *, cudaFree> stored;
  OK(cudaMalloc(&stored.handle, sizeof(CUtensorMap)));
  check_tensor_map([&](Word *to, const CUtensorMap &map) {
    OK(cudaMemcpy(stored, &map, sizeof map, cudaMemcpyHostToDevice));
    churn();
    copy_by_stored_map<<<TILES, CELLS>>>(to, stored);
  });
}
