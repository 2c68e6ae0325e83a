// What the programs share: checks, data whose every word is known, and ballast.
//
// A program sets its data up, calls `churn` to push it off a device of 128 MiB, uses it, and checks
// each word on the host.
#pragma once

#include <cuda.h>
#include <cuda_runtime.h>

#include <cstdint>
#include <map>
#include <stdexcept>
#include <string>
#include <vector>

#ifndef SUFFIX
#define SUFFIX ""
#endif

using Word = uint32_t;
constexpr size_t WORDS = 2 << 20, BYTES = WORDS * sizeof(Word);
// The same words as a matrix.
constexpr size_t WIDTH = 1024, HEIGHT = WORDS / WIDTH, ROW = WIDTH * sizeof(Word);
constexpr unsigned BLOCKS = 128, THREADS = 256;

// Thrown when the driver answers that it does not support a call.
struct Refused : std::runtime_error {
  using runtime_error::runtime_error;
};

std::map<std::string, void (*)()> &programs();
// Uses 192 MiB of other allocations, and waits for the device.
void churn();
// After a reset has freed those allocations.
void replace_ballast();
// The other end of the program `ipc`.
void add_one_to_shared(const std::string &handle_in_hex);

#define PROGRAM(name)                                                                    \
  static void name();                                                                    \
  static const bool name##_is_listed = programs().emplace(#name SUFFIX, name).second;    \
  static void name()

#define WHERE(what) (std::string(__FILE__ ":") + std::to_string(__LINE__) + ": " what)
#define REQUIRE(...) ((__VA_ARGS__) ? void() : throw std::runtime_error(WHERE(#__VA_ARGS__)))
#define OK(...) succeeded((__VA_ARGS__), WHERE(#__VA_ARGS__))
// Also clears the error, which the runtime would report again after the next launch.
#define FAILS(code, ...) (REQUIRE((__VA_ARGS__) == code), void(cudaGetLastError()))
#define EXPECT(values, ...) \
  expect_each(values, [&](size_t i) { return Word(__VA_ARGS__); }, WHERE(#values))
// A function of the driver, found as libraries find it, so that nothing links to libcuda.
#define DRIVER(name) reinterpret_cast<decltype(&name)>(driver_function(#name))
#define FOR_EACH(i, count) \
  for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x)

// Each file has its own copy of the rest, since the default stream is chosen by file.
namespace {

inline void succeeded(int code, const std::string &where) {
  static_assert(int(cudaErrorNotSupported) == int(CUDA_ERROR_NOT_SUPPORTED));
  if (code == cudaErrorNotSupported) throw Refused(where);
  if (code) throw std::runtime_error(where + " gave " + cudaGetErrorName(cudaError_t(code)));
}

inline void *driver_function(const char *name) {
  void *function = nullptr;
  OK(cudaGetDriverEntryPointByVersion(name, &function, CUDA_VERSION, cudaEnableDefault));
  REQUIRE(function);
  return function;
}

__host__ __device__ inline Word noise(Word seed, size_t i) {
  Word x = Word(i) * 2654435761u + seed * 0x85ebca6bu;
  return x ^ x >> 15;
}

__global__ void fill(Word *to, size_t count, Word seed) { FOR_EACH(i, count) to[i] = noise(seed, i); }

__global__ void add(Word *to, const Word *from, Word more) { FOR_EACH(i, WORDS) to[i] = from[i] + more; }

template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), cudaStream_t stream, Arguments &&...arguments) {
  kernel<<<BLOCKS, THREADS, 0, stream>>>(static_cast<Parameters>(arguments)...);
  OK(cudaGetLastError());
}

inline std::vector<Word> host_noise(Word seed) {
  std::vector<Word> words(WORDS);
  for (size_t i = 0; i < WORDS; i++) words[i] = noise(seed, i);
  return words;
}

// Waits for every stream, then reads device or host memory.
inline std::vector<Word> read(const Word *from, size_t count = WORDS) {
  std::vector<Word> words(count);
  OK(cudaDeviceSynchronize());
  OK(cudaMemcpy(words.data(), from, count * sizeof(Word), cudaMemcpyDefault));
  return words;
}

template <class Right>
void expect_each(const std::vector<Word> &words, Right right, const std::string &where) {
  for (size_t i = 0; i < words.size(); i++) {
    if (words[i] == right(i)) continue;
    throw std::runtime_error(where + ": word " + std::to_string(i) + " is " +
                             std::to_string(words[i]) + ", not " + std::to_string(right(i)));
  }
}

// Frees a handle at the end of its scope.
template <class Handle, auto release> struct Owned {
  Handle handle{};
  Owned() = default;
  Owned(Owned &&other) : handle(other.handle) { other.handle = {}; }
  ~Owned() {
    if (handle) release(handle);
  }
  operator Handle() const { return handle; }
};

// A device allocation that holds `noise(seed, i)`.
struct Buffer : Owned<Word *, cudaFree> {
  explicit Buffer(Word seed, size_t count = WORDS) {
    OK(cudaMalloc(&handle, count * sizeof(Word)));
    launch(fill, 0, handle, count, seed);
    OK(cudaStreamSynchronize(0));
  }
};

// The same in pinned host memory.
struct Pinned : Owned<Word *, cudaFreeHost> {
  explicit Pinned(Word seed) {
    OK(cudaMallocHost(&handle, BYTES));
    for (size_t i = 0; i < WORDS; i++) handle[i] = noise(seed, i);
  }
};

struct Stream : Owned<cudaStream_t, cudaStreamDestroy> {
  Stream() { OK(cudaStreamCreateWithFlags(&handle, cudaStreamNonBlocking)); }
};

// Makes `later` wait for what `earlier` has queued.
inline void order(cudaStream_t earlier, cudaStream_t later) {
  Owned<cudaEvent_t, cudaEventDestroy> event;
  OK(cudaEventCreateWithFlags(&event.handle, cudaEventDisableTiming));
  OK(cudaEventRecord(event, earlier));
  OK(cudaStreamWaitEvent(later, event));
}

inline std::vector<Buffer> buffers(Word count, Word first_seed = 0) {
  std::vector<Buffer> all;
  for (Word n = 0; n < count; n++) all.emplace_back(first_seed + n);
  return all;
}

}  // namespace
