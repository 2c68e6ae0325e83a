// Contexts that come and go, and a stream that waits for another's write.
#include "harness.cuh"

// Destroying a context frees its memory. The runtime works in whichever context is current.
PROGRAM(created_context) {
  Buffer kept(1);
  for (int round = 0; round < 2; round++) {
    CUcontext created;
    OK(DRIVER(cuCtxCreate)(&created, nullptr, 0, 0));
    {
      Stream stream;
      auto all = buffers(24);
      for (auto &buffer : all) launch(add, stream, buffer, buffer, 1);
      for (Word n = 0; n < 24; n++) EXPECT(read(all[n]), noise(n, i) + 1);
      all[0].handle = nullptr;
    }
    OK(DRIVER(cuCtxDestroy)(created));
    churn();
    launch(add, 0, kept, kept, 1);
  }
  EXPECT(read(kept), noise(1, i) + 2);
}

PROGRAM(reset_and_go_on) {
  for (int round = 0; round < 2; round++) {
    churn();
    OK(cudaDeviceReset());
    replace_ballast();
  }
  churn();
}

// The wait is queued before the write, so a pager that orders the write after it hangs.
PROGRAM(awaited_value) {
  Stream waiter, writer;
  Buffer flags(1), data(2), out(3);
  churn();
  launch(add, writer, data, data, 1);
  OK(DRIVER(cuStreamWaitValue32)(waiter, CUdeviceptr(flags + 1000), 77, CU_STREAM_WAIT_VALUE_EQ));
  OK(DRIVER(cuStreamWriteValue32)(writer, CUdeviceptr(flags + 1000), 77, 0));
  launch(add, waiter, out, data, 1);
  EXPECT(read(out), noise(2, i) + 2);
}
