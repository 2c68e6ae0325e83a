// Every form of copy and memset, on data that has left the device. Most cover only a part of their
// target, whose other bytes must survive.
#include "harness.cuh"

namespace {

// A box within the words, seen as slices of SLICE rows.
constexpr size_t SLICE = 64, LEFT = 3, TOP = 5, FRONT = 2, WIDE = 900, HIGH = 50, DEEP = 27;
constexpr size_t CORNER = (FRONT * SLICE + TOP) * WIDTH + LEFT, WIDE_BYTES = WIDE * sizeof(Word);
constexpr cudaExtent BOX{WIDE_BYTES, HIGH, DEEP};
// A stretch of the words, and the rows of a rectangle that starts at CORNER.
constexpr size_t START = 1001, LENGTH = WORDS - 5000, LENGTH_BYTES = LENGTH * sizeof(Word), ROWS = 1800;

bool in_stretch(size_t i) { return i - START < LENGTH; }
bool in_rectangle(size_t i) { return i % WIDTH - LEFT < WIDE && i / WIDTH - CORNER / WIDTH < ROWS; }
bool in_box(size_t i) {
  return i % WIDTH - LEFT < WIDE && i / WIDTH % SLICE - TOP < HIGH && i / WIDTH / SLICE - FRONT < DEEP;
}

// Runs `copy(to, from)` between device memory and each kind of memory, both ways.
template <class Copy> void each_way(bool (*covered)(size_t), Copy copy, bool with_host = true) {
  for (int way = 0; way < (with_host ? 5 : 1); way++) {
    Buffer source(1), target(2);
    Pinned pinned(way == 1 ? 1 : 2);
    std::vector<Word> pageable = host_noise(way == 2 ? 1 : 2);
    Word *from = way == 1 ? pinned.handle : way == 2 ? pageable.data() : source.handle;
    Word *to = way == 3 ? pinned.handle : way == 4 ? pageable.data() : target.handle;
    churn();
    copy(to, from);
    churn();
    EXPECT(read(to), noise(covered(i) ? 1 : 2, i));
  }
}

template <class Set> void check_set(bool (*covered)(size_t), Word value, Set set) {
  Buffer target(1);
  churn();
  set(target.handle);
  churn();
  EXPECT(read(target), covered(i) ? value : noise(1, i));
}

cudaPitchedPtr slices(Word *words) { return {words, ROW, ROW, SLICE}; }

template <class Parameters> Parameters box(Word *to, Word *from) {
  Parameters copy{};
  copy.srcPtr = slices(from);
  copy.dstPtr = slices(to);
  copy.srcPos = copy.dstPos = {LEFT * sizeof(Word), TOP, FRONT};
  copy.extent = BOX;
  return copy;
}

cudaMemcpy3DParms box_anywhere(Word *to, Word *from) {
  auto copy = box<cudaMemcpy3DParms>(to, from);
  copy.kind = cudaMemcpyDefault;
  return copy;
}

__device__ Word variable[WORDS];

}  // namespace

#define COPY(...) [&](Word *to, Word *from) { OK(__VA_ARGS__); }
#define SET(...) [&](Word *to) { OK(__VA_ARGS__); }

PROGRAM(copies) {
  Stream stream;
  auto any = cudaMemcpyDefault;
  each_way(in_stretch, COPY(cudaMemcpy(to + START, from + START, LENGTH_BYTES, any)));
  each_way(in_stretch, COPY(cudaMemcpyAsync(to + START, from + START, LENGTH_BYTES, any, stream)));
}

PROGRAM(copies_by_direction) {
  std::vector<Word> in = host_noise(1), out(WORDS);
  Buffer a(2), b(3);
  for (bool queued : {false, true}) {
    auto copy = [&](Word *to, Word *from, cudaMemcpyKind kind) {
      churn();
      OK(queued ? cudaMemcpyAsync(to, from, BYTES, kind, 0) : cudaMemcpy(to, from, BYTES, kind));
    };
    in = host_noise(10 + queued);
    copy(a, in.data(), cudaMemcpyHostToDevice);
    copy(b, a, cudaMemcpyDeviceToDevice);
    copy(out.data(), b, cudaMemcpyDeviceToHost);
    OK(cudaStreamSynchronize(0));
    EXPECT(out, in[i]);
  }
  // Within one allocation.
  Buffer twice(4, 2 * WORDS);
  churn();
  OK(cudaMemcpy(twice + WORDS, twice, BYTES, cudaMemcpyDeviceToDevice));
  EXPECT(read(twice, 2 * WORDS), noise(4, i % WORDS));
}

PROGRAM(copies_2d) {
  Stream stream;
  auto any = cudaMemcpyDefault;
  each_way(in_rectangle, COPY(cudaMemcpy2D(to + CORNER, ROW, from + CORNER, ROW, WIDE_BYTES, ROWS, any)));
  each_way(in_rectangle,
           COPY(cudaMemcpy2DAsync(to + CORNER, ROW, from + CORNER, ROW, WIDE_BYTES, ROWS, any, stream)));
}

PROGRAM(copies_3d) {
  Stream stream;
  cudaMemcpy3DParms copy;
  each_way(in_box, COPY(cudaMemcpy3D(&(copy = box_anywhere(to, from)))));
  each_way(in_box, COPY(cudaMemcpy3DAsync(&(copy = box_anywhere(to, from)), stream)));
}

// The one device is its own peer.
PROGRAM(copies_peer) {
  Stream stream;
  cudaMemcpy3DPeerParms copy;
  each_way(in_stretch, COPY(cudaMemcpyPeer(to + START, 0, from + START, 0, LENGTH_BYTES)), false);
  each_way(in_stretch, COPY(cudaMemcpyPeerAsync(to + START, 0, from + START, 0, LENGTH_BYTES, stream)),
           false);
  each_way(in_box, COPY(cudaMemcpy3DPeer(&(copy = box<decltype(copy)>(to, from)))), false);
  each_way(in_box, COPY(cudaMemcpy3DPeerAsync(&(copy = box<decltype(copy)>(to, from)), stream)), false);
}

PROGRAM(copies_batch) {
  Stream stream;
  each_way(in_stretch, [&](Word *to, Word *from) {
    void *targets[] = {to + START, to + START + 100};
    const void *sources[] = {from + START, from + START + 100};
    size_t sizes[] = {100 * sizeof(Word), LENGTH_BYTES - 100 * sizeof(Word)}, first = 0;
    cudaMemcpyAttributes attributes{};
    attributes.srcAccessOrder = cudaMemcpySrcAccessOrderStream;
    OK(cudaMemcpyBatchAsync(targets, sources, sizes, 2, &attributes, &first, 1, stream));
  });
  each_way(in_box, [&](Word *to, Word *from) {
    cudaMemcpy3DBatchOp copy{};
    copy.src.type = copy.dst.type = cudaMemcpyOperandTypePointer;
    copy.src.op.ptr = {from + CORNER, ROW, SLICE, {}};
    copy.dst.op.ptr = {to + CORNER, ROW, SLICE, {}};
    copy.extent = BOX;
    copy.srcAccessOrder = cudaMemcpySrcAccessOrderStream;
    OK(cudaMemcpy3DBatchAsync(1, &copy, 0, stream));
  });
}

PROGRAM(copies_symbols) {
  Stream stream;
  auto any = cudaMemcpyDefault;
  each_way(in_stretch, [&](Word *to, Word *from) {
    OK(cudaMemcpyToSymbol(variable, from + START, LENGTH_BYTES, 8, any));
    OK(cudaMemcpyFromSymbol(to + START, variable, LENGTH_BYTES, 8, any));
  });
  each_way(in_stretch, [&](Word *to, Word *from) {
    OK(cudaMemcpyToSymbolAsync(variable, from + START, LENGTH_BYTES, 16, any, stream));
    OK(cudaMemcpyFromSymbolAsync(to + START, variable, LENGTH_BYTES, 16, any, stream));
  });
}

PROGRAM(copies_arrays) {
  Stream stream;
  auto format = cudaCreateChannelDesc<Word>();
  auto on_device = cudaMemcpyDeviceToDevice;
  Owned<cudaArray_t, cudaFreeArray> flat, other, deep;
  OK(cudaMallocArray(&flat.handle, &format, WIDE, ROWS));
  OK(cudaMallocArray(&other.handle, &format, WIDE, ROWS));
  OK(cudaMalloc3DArray(&deep.handle, &format, {WIDE, HIGH, DEEP}));
  each_way(in_rectangle, [&](Word *to, Word *from) {
    OK(cudaMemcpy2DToArray(flat, 0, 0, from + CORNER, ROW, WIDE_BYTES, ROWS, on_device));
    OK(cudaMemcpy2DFromArray(to + CORNER, ROW, flat, 0, 0, WIDE_BYTES, ROWS, on_device));
  }, false);
  each_way(in_rectangle, [&](Word *to, Word *from) {
    OK(cudaMemcpy2DToArrayAsync(other, 0, 0, from + CORNER, ROW, WIDE_BYTES, ROWS, on_device, stream));
    OK(cudaMemcpy2DFromArrayAsync(to + CORNER, ROW, other, 0, 0, WIDE_BYTES, ROWS, on_device, stream));
  }, false);
  each_way(in_box, [&](Word *to, Word *from) {
    cudaMemcpy3DParms in{}, out{};
    in.srcPtr = slices(from + CORNER);
    out.dstPtr = slices(to + CORNER);
    in.dstArray = out.srcArray = deep;
    in.extent = out.extent = {WIDE, HIGH, DEEP};
    in.kind = out.kind = on_device;
    OK(cudaMemcpy3D(&in));
    OK(cudaMemcpy3D(&out));
  }, false);

  // The driver's calls for arrays of one dimension.
  constexpr size_t count = 1 << 14;
  Owned<cudaArray_t, cudaFreeArray> line;
  OK(cudaMallocArray(&line.handle, &format, count));
  each_way([](size_t i) { return i < count; }, [&](Word *to, Word *from) {
    OK(DRIVER(cuMemcpyDtoA)(CUarray(line.handle), 0, CUdeviceptr(from), count * sizeof(Word)));
    OK(DRIVER(cuMemcpyAtoD)(CUdeviceptr(to), CUarray(line.handle), 0, count * sizeof(Word)));
  }, false);
}

PROGRAM(memsets) {
  Stream stream;
  constexpr Word bytes = 0x07070707, halves = 0x01020102, whole = 0x01020304;
  check_set(in_stretch, bytes, SET(cudaMemset(to + START, 7, LENGTH_BYTES)));
  check_set(in_stretch, bytes, SET(cudaMemsetAsync(to + START, 7, LENGTH_BYTES, stream)));
  check_set(in_rectangle, bytes, SET(cudaMemset2D(to + CORNER, ROW, 7, WIDE_BYTES, ROWS)));
  check_set(in_rectangle, bytes, SET(cudaMemset2DAsync(to + CORNER, ROW, 7, WIDE_BYTES, ROWS, stream)));
  check_set(in_box, bytes, SET(cudaMemset3D(slices(to + CORNER), 7, BOX)));
  check_set(in_box, bytes, SET(cudaMemset3DAsync(slices(to + CORNER), 7, BOX, stream)));

  auto at = [](Word *address) { return CUdeviceptr(address); };
  check_set(in_stretch, halves, SET(DRIVER(cuMemsetD16)(at(to + START), 0x0102, 2 * LENGTH)));
  check_set(in_stretch, halves, SET(DRIVER(cuMemsetD16Async)(at(to + START), 0x0102, 2 * LENGTH, stream)));
  check_set(in_stretch, whole, SET(DRIVER(cuMemsetD32)(at(to + START), whole, LENGTH)));
  check_set(in_stretch, whole, SET(DRIVER(cuMemsetD32Async)(at(to + START), whole, LENGTH, stream)));
  check_set(in_rectangle, halves, SET(DRIVER(cuMemsetD2D16)(at(to + CORNER), ROW, 0x0102, 2 * WIDE, ROWS)));
  check_set(in_rectangle, halves,
            SET(DRIVER(cuMemsetD2D16Async)(at(to + CORNER), ROW, 0x0102, 2 * WIDE, ROWS, stream)));
  check_set(in_rectangle, whole, SET(DRIVER(cuMemsetD2D32)(at(to + CORNER), ROW, whole, WIDE, ROWS)));
  check_set(in_rectangle, whole,
            SET(DRIVER(cuMemsetD2D32Async)(at(to + CORNER), ROW, whole, WIDE, ROWS, stream)));
}

PROGRAM(stream_values) {
  Stream stream;
  Buffer flags(1), data(2);
  churn();
  OK(DRIVER(cuStreamWriteValue32)(stream, CUdeviceptr(flags + START), 77, 0));
  churn();
  OK(DRIVER(cuStreamWaitValue32)(stream, CUdeviceptr(flags + START), 77, CU_STREAM_WAIT_VALUE_EQ));
  launch(add, stream, data, flags, 0);
  EXPECT(read(data), i == START ? 77 : noise(1, i));
}
