// Pointers that reach a kernel by another way than its arguments. Each route has a kernel of its
// own, which runs twice on different buffers.
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdio>
#include <functional>

#include "harness.cuh"

namespace {

struct Table {
  Word *to;
  const Word *from;
};

__device__ Table table_variable;
__constant__ Table table_constant;

__device__ void follow(Table table) { FOR_EACH(i, WORDS) table.to[i] = table.from[i] + 1; }
__global__ void follow_copied(const Table *table) { follow(*table); }
__global__ void follow_pinned(const Table *table) { follow(*table); }
__global__ void follow_registered(const Table *table) { follow(*table); }
__global__ void follow_written(const Table *table) { follow(*table); }
__global__ void follow_nested(const Table *const *table) { follow(**table); }
__global__ void follow_variable() { follow(table_variable); }
__global__ void follow_constant() { follow(table_constant); }
__global__ void write_table(Table *table, Word *to, const Word *from) { *table = {to, from}; }

constexpr uintptr_t DISGUISE = 0x5a5a5a5a5a5a5a5a;

__global__ void follow_disguised(Word *to, uintptr_t from) {
  follow({to, from ? reinterpret_cast<Word *>(from ^ DISGUISE) : to});
}

// `store` puts the table where the kernel that `use` launches will find it.
template <class Store, class Use> void check_route(Store store, Use use) {
  auto all = buffers(4);
  for (Word n : {0, 2}) {
    store(Table{all[n], all[n + 1]});
    churn();
    use();
    churn();
    EXPECT(read(all[n]), noise(n + 1, i) + 1);
  }
}

template <class T> struct OnDevice : Owned<T *, cudaFree> {
  OnDevice() { OK(cudaMalloc(&this->handle, sizeof(T))); }
  void operator()(T value) const { OK(cudaMemcpy(this->handle, &value, sizeof(T), cudaMemcpyHostToDevice)); }
};

}  // namespace

PROGRAM(table_copied) {
  OnDevice<Table> table;
  check_route(std::cref(table), [&] { launch(follow_copied, 0, table); });
}

PROGRAM(table_of_tables) {
  OnDevice<Table> inner;
  OnDevice<Table *> outer;
  outer(inner);
  check_route(std::cref(inner), [&] { launch(follow_nested, 0, outer); });
}

PROGRAM(table_in_variable) {
  check_route([](Table table) { OK(cudaMemcpyToSymbol(table_variable, &table, sizeof table)); },
              [] { launch(follow_variable, 0); });
  check_route([](Table table) { OK(cudaMemcpyToSymbol(table_constant, &table, sizeof table)); },
              [] { launch(follow_constant, 0); });
}

PROGRAM(table_pinned) {
  Owned<Table *, cudaFreeHost> pinned;
  OK(cudaMallocHost(&pinned.handle, sizeof(Table)));
  check_route([&](Table table) { *pinned = table; }, [&] { launch(follow_pinned, 0, pinned); });

  std::vector<Table> ordinary(1024);
  Table *seen;
  OK(cudaHostRegister(ordinary.data(), 1024 * sizeof(Table), cudaHostRegisterMapped));
  OK(cudaHostGetDevicePointer(&seen, ordinary.data(), 0));
  check_route([&](Table table) { ordinary[100] = table; }, [&] { launch(follow_registered, 0, seen + 100); });
  OK(cudaHostUnregister(ordinary.data()));
}

PROGRAM(table_written) {
  OnDevice<Table> table;
  check_route([&](Table value) { launch(write_table, 0, table, value.to, value.from); },
              [&] { launch(follow_written, 0, table); });
}

// No scan can find these two pointers. A pager must give the right words or stop the program.
PROGRAM(stray_first) {
  Buffer to(1), from(2);
  churn();
  launch(follow_disguised, 0, to, uintptr_t(from.handle) ^ DISGUISE);
  EXPECT(read(to), noise(2, i) + 1);
}

PROGRAM(stray_later) {
  Buffer to(1), from(2);
  for (uintptr_t disguised : {uintptr_t(0), uintptr_t(0), uintptr_t(from.handle) ^ DISGUISE}) {
    churn();
    launch(follow_disguised, 0, to, disguised);
  }
  EXPECT(read(to), noise(2, i) + 1);
}

PROGRAM(ipc) {
  Buffer shared(1);
  churn();
  cudaIpcMemHandle_t handle;
  OK(cudaIpcGetMemHandle(&handle, shared));
  char hex[2 * sizeof handle + 1], name[] = "programs", flag[] = "--shared";
  for (size_t n = 0; n < sizeof handle; n++) std::sprintf(hex + 2 * n, "%02hhx", handle.reserved[n]);
  churn();

  char *arguments[] = {name, flag, hex, nullptr};
  pid_t child;
  int status;
  REQUIRE(posix_spawn(&child, "/proc/self/exe", nullptr, nullptr, arguments, environ) == 0);
  REQUIRE(waitpid(child, &status, 0) == child && status == 0);
  churn();
  EXPECT(read(shared), noise(1, i) + 1);
}

void add_one_to_shared(const std::string &hex) {
  cudaIpcMemHandle_t handle;
  for (size_t n = 0; n < sizeof handle; n++) handle.reserved[n] = std::stoi(hex.substr(2 * n, 2), nullptr, 16);
  void *shared;
  OK(cudaIpcOpenMemHandle(&shared, handle, cudaIpcMemLazyEnablePeerAccess));
  launch(add, 0, shared, shared, 1);
  OK(cudaDeviceSynchronize());
  OK(cudaIpcCloseMemHandle(shared));
}
