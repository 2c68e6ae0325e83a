// Graphs. Their data leaves the device between building and launching, and between launches.
#include "harness.cuh"

namespace {

using Exec = Owned<cudaGraphExec_t, cudaGraphExecDestroy>;

struct Graph : Owned<cudaGraph_t, cudaGraphDestroy> {
  Graph() { OK(cudaGraphCreate(&handle, 0)); }

  template <class Work> Graph(cudaStream_t stream, Work work) {
    OK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    work();
    OK(cudaStreamEndCapture(stream, &handle));
  }

  Exec instantiate() const {
    Exec exec;
    OK(cudaGraphInstantiate(&exec.handle, handle));
    return exec;
  }
};

// The parameters of a node that runs `add`.
struct Add : cudaKernelNodeParams {
  Word *to, *from, more;
  void *arguments[3] = {&to, &from, &more};

  Add(Word *to, Word *from, Word more)
      : cudaKernelNodeParams{(void *)add, BLOCKS, THREADS, 0, arguments, nullptr},
        to(to), from(from), more(more) {}
};

void run(const Exec &exec, cudaStream_t stream, int times = 1) {
  for (int n = 0; n < times; n++) {
    churn();
    OK(cudaGraphLaunch(exec, stream));
  }
  churn();
}

}  // namespace

PROGRAM(graph_captured) {
  Stream stream, side;
  Buffer a(1), b(2), c(3), d(4);
  Pinned out(5);
  churn();
  // The graph itself is gone before the first launch.
  Exec exec = Graph(stream, [&] {
    launch(add, stream, a, a, 1);
    order(stream, side);
    OK(cudaMemcpyAsync(b, a, BYTES, cudaMemcpyDefault, side));
    OK(cudaMemsetAsync(c, 1, BYTES / 2, stream));
    order(side, stream);
    launch(add, stream, d, b, 10);
    OK(cudaMemcpyAsync(out, d, BYTES, cudaMemcpyDefault, stream));
  }).instantiate();
  EXPECT(read(a), noise(1, i));
  OK(cudaGraphUpload(exec, stream));
  run(exec, stream, 2);
  run(exec, 0);
  EXPECT(read(out), noise(1, i) + 13);
  EXPECT(read(c), i < WORDS / 2 ? 0x01010101 : noise(3, i));
}

// Other streams go on working, and so evicting, while one captures.
PROGRAM(graph_beside_work) {
  Stream stream, other;
  Buffer data(1);
  auto all = buffers(24, 2);
  Exec exec = Graph(stream, [&] {
    launch(add, stream, data, data, 1);
    for (auto &buffer : all) launch(add, other, buffer, buffer, 1);
    launch(add, stream, data, data, 1);
  }).instantiate();
  run(exec, stream);
  EXPECT(read(data), noise(1, i) + 2);
  for (Word n = 0; n < 24; n++) EXPECT(read(all[n]), noise(2 + n, i) + 1);
}

PROGRAM(graph_built) {
  Buffer a(1), b(2), c(3);
  Graph graph;
  cudaGraphNode_t set, copy, kernel;
  cudaMemsetParams half{a, 0, 9, sizeof(Word), WORDS / 2, 1};
  Add last(c, b, 1);
  OK(cudaGraphAddMemsetNode(&set, graph, nullptr, 0, &half));
  OK(cudaGraphAddMemcpyNode1D(&copy, graph, &set, 1, b, a, BYTES, cudaMemcpyDeviceToDevice));
  OK(cudaGraphAddKernelNode(&kernel, graph, &copy, 1, &last));
  run(graph.instantiate(), 0);
  EXPECT(read(c), i < WORDS / 2 ? 10 : noise(1, i) + 1);
}

PROGRAM(graph_updated) {
  Stream stream;
  auto all = buffers(10);
  auto capture = [&](Word to, Word from) {
    return Graph(stream, [&] { launch(add, stream, all[to], all[from], 1); });
  };
  Graph graph = capture(0, 1);
  Exec exec = graph.instantiate();
  cudaGraphNode_t node;
  size_t count = 1;
  OK(cudaGraphGetNodes(graph, &node, &count));

  // Changing the graph does not change what was made from it.
  Add changed(all[2], all[3], 2), in_place(all[4], all[5], 3);
  OK(cudaGraphKernelNodeSetParams(node, &changed));
  run(exec, stream);
  run(graph.instantiate(), stream);
  OK(cudaGraphExecKernelNodeSetParams(exec, node, &in_place));
  run(exec, stream);
  cudaGraphExecUpdateResultInfo result;
  OK(cudaGraphExecUpdate(exec, capture(6, 7), &result));
  run(exec, stream);
  EXPECT(read(all[0]), noise(1, i) + 1);
  EXPECT(read(all[2]), noise(3, i) + 2);
  EXPECT(read(all[4]), noise(5, i) + 3);
  EXPECT(read(all[6]), noise(7, i) + 1);

  Graph moves;
  cudaGraphNode_t set, copy;
  cudaMemsetParams clear{all[0], 0, 0, sizeof(Word), WORDS, 1};
  auto on_device = cudaMemcpyDeviceToDevice;
  OK(cudaGraphAddMemsetNode(&set, moves, nullptr, 0, &clear));
  OK(cudaGraphAddMemcpyNode1D(&copy, moves, nullptr, 0, all[2], all[1], BYTES, on_device));
  Exec moving = moves.instantiate();
  clear.dst = all[8];
  OK(cudaGraphExecMemsetNodeSetParams(moving, set, &clear));
  OK(cudaGraphExecMemcpyNodeSetParams1D(moving, copy, all[9], all[3], BYTES, on_device));
  run(moving, stream);
  EXPECT(read(all[8]), 0);
  EXPECT(read(all[9]), noise(3, i));
}

PROGRAM(graph_children) {
  Stream stream;
  Buffer a(1), b(2), c(3);
  Graph inner(stream, [&] { launch(add, stream, b, a, 1); }), middle, outer;
  cudaGraphNode_t child, kernel;
  Add last(c, b, 1);
  OK(cudaGraphAddChildGraphNode(&child, middle, nullptr, 0, inner));
  OK(cudaGraphAddChildGraphNode(&child, outer, nullptr, 0, middle));
  OK(cudaGraphAddKernelNode(&kernel, outer, &child, 1, &last));
  Owned<cudaGraph_t, cudaGraphDestroy> clone;
  OK(cudaGraphClone(&clone.handle, outer));
  Exec exec;
  OK(cudaGraphInstantiate(&exec.handle, clone));
  run(exec, stream);
  EXPECT(read(c), noise(1, i) + 2);
}

// One allocation lives within the graph, and the other outlives each launch.
PROGRAM(graph_allocations) {
  Stream stream;
  Buffer data(1), out(2);
  Word *scratch, *result;
  Exec exec = Graph(stream, [&] {
    OK(cudaMallocAsync(&scratch, BYTES, stream));
    OK(cudaMallocAsync(&result, BYTES, stream));
    launch(add, stream, scratch, data, 1);
    launch(add, stream, data, scratch, 1);
    launch(add, stream, result, scratch, 10);
    OK(cudaFreeAsync(scratch, stream));
  }).instantiate();
  for (Word round = 0; round < 2; round++) {
    run(exec, stream);
    launch(add, stream, out, result, 0);
    OK(cudaFreeAsync(result, stream));
    EXPECT(read(out), noise(1, i) + 2 * round + 11);
  }
}

PROGRAM(graph_past_the_budget) {
  Stream stream;
  auto all = buffers(32);
  Graph graph(stream, [&] {
    for (Word n = 1; n < 32; n++) launch(add, stream, all[n], all[n - 1], 1);
    launch(add, stream, all[0], all[31], 1);
  });
  run(graph.instantiate(), stream, 2);
  EXPECT(read(all[0]), noise(0, i) + 64);
}
