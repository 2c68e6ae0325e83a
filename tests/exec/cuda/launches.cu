// Each way to launch a kernel, from several streams and threads.
#include <cooperative_groups.h>

#include <future>

#include "harness.cuh"

namespace {

__global__ void add_then_reverse(Word *to, Word *data) {
  FOR_EACH(i, WORDS) data[i]++;
  cooperative_groups::this_grid().sync();
  FOR_EACH(i, WORDS) to[i] = data[WORDS - 1 - i];
}

// Keeps its stream busy for some milliseconds, so that the host runs ahead.
__global__ void dawdle() {
  for (long long start = clock64(); clock64() - start < 5000000;) {}
}

struct Many {
  Word *all[40];
};

__global__ void sum_many(Word *to, Many from) {
  FOR_EACH(i, WORDS) {
    to[i] = 0;
    for (Word *part : from.all) to[i] += part[i]++;
  }
}

struct Nested {
  char tag;
  struct {
    short offset;
    const Word *end;
  } input;
  Word *output;
};

__global__ void add_nested(char, Nested nested) {
  FOR_EACH(i, WORDS) nested.output[i] = (nested.input.end - WORDS)[i] + nested.input.offset;
}

// Runs a launch of `add`, which gets the addresses of its arguments.
template <class Launch> void check_add(Launch run) {
  Buffer to(1), from(2);
  Word more = 5;
  void *arguments[] = {&to.handle, &from.handle, &more};
  churn();
  run(arguments);
  churn();
  EXPECT(read(to), noise(2, i) + 5);
}

}  // namespace

PROGRAM(launch_forms) {
  Stream stream;
  cudaLaunchAttribute cluster{cudaLaunchAttributeClusterDimension};
  cluster.val.clusterDim = {2, 1, 1};
  cudaLaunchConfig_t config{BLOCKS, THREADS, 0, stream, &cluster, 1};
  check_add([&](void **arguments) { OK(cudaLaunchKernel((void *)add, BLOCKS, THREADS, arguments, 0, 0)); });
  check_add([&](void **arguments) { OK(cudaLaunchKernelExC(&config, (void *)add, arguments)); });

  CUfunction function;
  OK(cudaGetFuncBySymbol(&function, (void *)add));
  check_add([&](void **arguments) {
    OK(DRIVER(cuLaunchKernel)(function, BLOCKS, 1, 1, THREADS, 1, 1, 0, stream, arguments, nullptr));
  });
  // The arguments packed into one buffer.
  check_add([&](void **arguments) {
    struct {
      Word *to, *from, more;
    } packed{*(Word **)arguments[0], *(Word **)arguments[1], 5};
    size_t size = offsetof(decltype(packed), more) + sizeof(Word);
    void *extra[] = {CU_LAUNCH_PARAM_BUFFER_POINTER, &packed, CU_LAUNCH_PARAM_BUFFER_SIZE, &size,
                     CU_LAUNCH_PARAM_END};
    OK(DRIVER(cuLaunchKernel)(function, BLOCKS, 1, 1, THREADS, 1, 1, 0, stream, nullptr, extra));
  });
}

PROGRAM(cooperative) {
  Buffer to(1), data(2);
  void *arguments[] = {&to.handle, &data.handle};
  churn();
  OK(cudaLaunchCooperativeKernel((void *)add_then_reverse, 16, THREADS, arguments, 0, 0));
  churn();
  EXPECT(read(to), noise(2, WORDS - 1 - i) + 1);
}

// The input is named only by an address in the middle of its allocation.
PROGRAM(nested_arguments) {
  Buffer to(2), big(3, 3 * WORDS);
  churn();
  launch(add_nested, 0, 'x', Nested{'y', {4, big + 2 * WORDS}, to});
  churn();
  EXPECT(read(to), noise(3, WORDS + i) + 4);
}

PROGRAM(past_the_budget) {
  auto parts = buffers(40);
  Buffer sum(99), whole(7, 40 * WORDS);
  Many many;
  for (Word n = 0; n < 40; n++) many.all[n] = parts[n];
  for (int round = 0; round < 2; round++) launch(sum_many, 0, sum, many);
  std::vector<Word> right(WORDS, 40);
  for (Word n = 0; n < 40; n++) {
    for (size_t i = 0; i < WORDS; i++) right[i] += noise(n, i);
  }
  EXPECT(read(sum), right[i]);
  EXPECT(read(parts[39]), noise(39, i) + 2);
  EXPECT(read(whole, 40 * WORDS), noise(7, i));
}

// Buffers pass from stream to stream, ordered by events alone, while the host is far ahead.
PROGRAM(streams) {
  Stream streams[4];
  auto all = buffers(32);
  for (Word round = 0; round < 6; round++) {
    for (Word s = 0; s < 4; s++) {
      if (s == round % 4) dawdle<<<1, 1, 0, streams[s]>>>();
      for (Word n = (s + round) % 4; n < 32; n += 4) launch(add, streams[s], all[n], all[n], n);
    }
    for (Word s = 0; s < 4; s++) order(streams[(s + 1) % 4], streams[s]);
  }
  for (Word n = 0; n < 32; n++) EXPECT(read(all[n]), noise(n, i) + 6 * n);
}

// All read one buffer at once, and each writes its own.
PROGRAM(threads) {
  Buffer common(1);
  std::vector<std::future<void>> threads;
  for (Word t = 0; t < 6; t++) {
    threads.push_back(std::async(std::launch::async, [&, t] {
      Stream own;
      cudaStream_t stream = t % 3 == 0 ? own.handle : t % 3 == 1 ? cudaStreamPerThread : 0;
      for (Word round = 0; round < 4; round++) {
        auto chain = buffers(6);
        for (Word n = 0; n < 6; n++) launch(add, stream, chain[n], n ? chain[n - 1] : common, t);
        EXPECT(read(chain[5]), noise(1, i) + 6 * t);
      }
    }));
  }
  for (auto &thread : threads) thread.get();
}

PROGRAM(host_functions) {
  Stream stream;
  Pinned staging(0);
  auto all = buffers(24, 1);
  auto double_all = [](void *words) {
    for (size_t i = 0; i < WORDS; i++) static_cast<Word *>(words)[i] *= 2;
  };
  for (auto &buffer : all) {
    OK(cudaMemcpyAsync(staging, buffer, BYTES, cudaMemcpyDefault, stream));
    OK(cudaLaunchHostFunc(stream, double_all, staging));
    launch(add, stream, buffer, staging, 1);
  }
  for (Word n = 0; n < 24; n++) EXPECT(read(all[n]), noise(n + 1, i) * 2 + 1);
}
