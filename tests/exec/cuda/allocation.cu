// Each way to get and free device memory, and the questions that can be asked about it.
#include "harness.cuh"

PROGRAM(plain) {
  // Odd sizes, from less than a page to several pages. Half are replaced in each round.
  const size_t counts[] = {1, 100, 4097, 300001, WORDS - 1, WORDS + 1, 5 * WORDS + 3, 7};
  std::map<Word, Buffer> live;
  for (Word seed = 0; seed < 32; seed++) {
    live.emplace(seed, Buffer(seed, counts[seed % 8]));
    REQUIRE(uintptr_t(live.at(seed).handle) % 256 == 0);
    if (seed % 8 < 7) continue;
    churn();
    for (auto &pair : live) EXPECT(read(pair.second, counts[pair.first % 8]), noise(pair.first, i));
    for (Word old = seed - 7 + seed / 8 % 2; old <= seed; old += 2) live.erase(old);
  }
}

PROGRAM(pitched) {
  constexpr size_t width = 1001, height = 2000, row = width * sizeof(Word);
  Owned<Word *, cudaFree> matrix;
  size_t pitch;
  OK(cudaMallocPitch(&matrix.handle, &pitch, row, height));
  REQUIRE(pitch >= row && pitch % 256 == 0);
  launch(fill, 0, matrix, pitch / sizeof(Word) * height, 1);
  churn();
  std::vector<Word> words(width * height);
  OK(cudaMemcpy2D(words.data(), row, matrix, pitch, row, height, cudaMemcpyDeviceToHost));
  EXPECT(words, noise(1, i / width * (pitch / sizeof(Word)) + i % width));
}

PROGRAM(pitched_3d) {
  constexpr size_t width = 250, height = 100, depth = 80, row = width * sizeof(Word);
  cudaPitchedPtr volume;
  OK(cudaMalloc3D(&volume, {row, height, depth}));
  launch(fill, 0, volume.ptr, volume.pitch / sizeof(Word) * height * depth, 1);
  churn();
  std::vector<Word> words(width * height * depth);
  cudaMemcpy3DParms copy{};
  copy.srcPtr = volume;
  copy.dstPtr = {words.data(), row, row, height};
  copy.extent = {row, height, depth};
  copy.kind = cudaMemcpyDeviceToHost;
  OK(cudaMemcpy3D(&copy));
  EXPECT(words, noise(1, i / width * (volume.pitch / sizeof(Word)) + i % width));
  OK(cudaFree(volume.ptr));
}

// Each link is freed on one stream while the other has yet to run, and its memory is soon reused.
PROGRAM(stream_ordered) {
  Stream streams[2];
  Buffer first(1);
  Word *last = nullptr;
  for (Word n = 0; n < 60; n++) {
    Word *next;
    order(streams[(n + 1) % 2], streams[n % 2]);
    OK(cudaMallocAsync(&next, BYTES + n % 3 * 4096, streams[n % 2]));
    launch(add, streams[n % 2], next, last ? last : first.handle, 1);
    if (last) OK(cudaFreeAsync(last, streams[n % 2]));
    last = next;
    if (n % 20 == 10) churn();
  }
  EXPECT(read(last), noise(1, i) + 60);
  // Each kind of free takes the other kind's memory.
  OK(cudaFree(last));
  OK(cudaMallocAsync(&last, BYTES, 0));
  OK(cudaFreeAsync(last, 0));
}

PROGRAM(pools) {
  cudaMemPoolProps properties{};
  properties.allocType = cudaMemAllocationTypePinned;
  properties.location.type = cudaMemLocationTypeDevice;
  Owned<cudaMemPool_t, cudaMemPoolDestroy> own;
  OK(cudaMemPoolCreate(&own.handle, &properties));
  cudaMemPool_t standard;
  OK(cudaDeviceGetDefaultMemPool(&standard, 0));
  Stream stream;

  for (cudaMemPool_t pool : {own.handle, standard}) {
    auto figure = [&](cudaMemPoolAttr which) {
      uint64_t value;
      OK(cudaMemPoolGetAttribute(pool, which, &value));
      return value;
    };
    uint64_t keep = UINT64_MAX, zero = 0;
    OK(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &keep));
    OK(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrUsedMemHigh, &zero));
    Word *all[20];
    for (Word n = 0; n < 20; n++) {
      OK(cudaMallocFromPoolAsync(&all[n], BYTES, pool, stream));
      launch(fill, stream, all[n], WORDS, n);
    }
    churn();
    REQUIRE(figure(cudaMemPoolAttrUsedMemCurrent) == 20 * BYTES);
    REQUIRE(figure(cudaMemPoolAttrReservedMemCurrent) >= 20 * BYTES);
    for (Word n = 0; n < 20; n++) {
      EXPECT(read(all[n]), noise(n, i));
      OK(cudaFreeAsync(all[n], stream));
    }
    OK(cudaStreamSynchronize(stream));
    OK(cudaMemPoolTrimTo(pool, 0));
    REQUIRE(figure(cudaMemPoolAttrUsedMemCurrent) == 0);
    REQUIRE(figure(cudaMemPoolAttrUsedMemHigh) == 20 * BYTES);
  }
}

PROGRAM(queries) {
  size_t before, after, total;
  OK(cudaMemGetInfo(&before, &total));
  Buffer buffer(1, 8 * WORDS), other(2);
  OK(cudaMemGetInfo(&after, &total));
  REQUIRE(after < before && before <= total);
  churn();

  Word *inside = buffer + 5 * WORDS + 3;
  cudaPointerAttributes attributes;
  OK(cudaPointerGetAttributes(&attributes, inside));
  REQUIRE(attributes.type == cudaMemoryTypeDevice && attributes.device == 0);
  REQUIRE(attributes.devicePointer == inside && attributes.hostPointer == nullptr);
  OK(cudaPointerGetAttributes(&attributes, &total));
  REQUIRE(attributes.type == cudaMemoryTypeUnregistered);

  CUdeviceptr base;
  size_t size;
  OK(DRIVER(cuMemGetAddressRange)(&base, &size, CUdeviceptr(inside)));
  REQUIRE(base == CUdeviceptr(buffer.handle) && size == 8 * BYTES);
  auto ask = [](CUpointer_attribute which, Word *address) {
    uint64_t value = 0;
    OK(DRIVER(cuPointerGetAttribute)(&value, which, CUdeviceptr(address)));
    return value;
  };
  CUcontext context;
  OK(DRIVER(cuCtxGetCurrent)(&context));
  REQUIRE(ask(CU_POINTER_ATTRIBUTE_CONTEXT, inside) == uint64_t(context));
  REQUIRE(ask(CU_POINTER_ATTRIBUTE_MEMORY_TYPE, inside) == CU_MEMORYTYPE_DEVICE);
  REQUIRE(ask(CU_POINTER_ATTRIBUTE_IS_MANAGED, inside) == 0);
  REQUIRE(ask(CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, inside) == base);
  REQUIRE(ask(CU_POINTER_ATTRIBUTE_RANGE_SIZE, inside) == size);
  uint64_t id = ask(CU_POINTER_ATTRIBUTE_BUFFER_ID, inside);
  REQUIRE(id == ask(CU_POINTER_ATTRIBUTE_BUFFER_ID, buffer));
  REQUIRE(id != ask(CU_POINTER_ATTRIBUTE_BUFFER_ID, other));
}

PROGRAM(bad_frees) {
  Buffer kept(1);
  Word *gone, on_stack;
  OK(cudaMalloc(&gone, BYTES));
  churn();
  OK(cudaFree(nullptr));
  OK(cudaFreeAsync(nullptr, 0));
  FAILS(cudaErrorInvalidValue, cudaFree(&on_stack));
  FAILS(cudaErrorInvalidValue, cudaFree(kept + 1024));
  OK(cudaFree(gone));
  FAILS(cudaErrorInvalidValue, cudaFree(gone));
  FAILS(cudaErrorMemoryAllocation, cudaMalloc(&gone, size_t(1) << 50));
  OK(cudaMalloc(&gone, 0));
  REQUIRE(gone == nullptr);
  EXPECT(read(kept), noise(1, i));
}

PROGRAM(own_mappings) {
  CUmemAllocationProp properties{};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  CUmemAccessDesc access{properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  CUmemGenericAllocationHandle memory;
  CUdeviceptr address;
  OK(DRIVER(cuMemCreate)(&memory, BYTES, &properties, 0));
  OK(DRIVER(cuMemAddressReserve)(&address, 2 * BYTES, 0, 0, 0));
  for (size_t offset : {size_t(0), BYTES}) OK(DRIVER(cuMemMap)(address + offset, BYTES, 0, memory, 0));
  OK(DRIVER(cuMemSetAccess)(address, 2 * BYTES, &access, 1));

  Word *mapped = reinterpret_cast<Word *>(address);
  Buffer in(1), out(2);
  churn();
  launch(add, 0, mapped, in, 1);
  churn();
  launch(add, 0, out, mapped + WORDS, 1);
  EXPECT(read(out), noise(1, i) + 2);

  for (size_t offset : {size_t(0), BYTES}) OK(DRIVER(cuMemUnmap)(address + offset, BYTES));
  OK(DRIVER(cuMemAddressFree)(address, 2 * BYTES));
  OK(DRIVER(cuMemRelease)(memory));
}
