// Launches kernels on a call's device and stream.
#pragma once

#include <cuda_runtime.h>

#include <mutex>

#include "cuda/merge.cuh"

namespace vc {

struct Grid {
  unsigned blocks, block, shared_bytes;

  Grid(unsigned blocks, unsigned block = kBlock, unsigned shared_bytes = 0)
      : blocks(blocks), block(block), shared_bytes(shared_bytes) {}
};

// Makes the call's device current while it lives, and keeps the first error.
class Launcher {
 public:
  explicit Launcher(const vc_call& call)
      : stream_(static_cast<cudaStream_t>(call.stream)), device_(call.device) {
    keep(cudaGetDevice(&previous_));
    if (previous_ != device_) keep(cudaSetDevice(device_));
  }

  ~Launcher() {
    if (previous_ != device_) cudaSetDevice(previous_);
  }

  int64_t capacity() {
    int multiprocessors = 1, threads = kBlock;
    keep(cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, device_));
    keep(cudaDeviceGetAttribute(&threads, cudaDevAttrMaxThreadsPerMultiProcessor, device_));
    return int64_t{multiprocessors} * threads;
  }

  // This stream's place in finished_blocks, or -1 if it has none. A graph gets none, since it may be replayed
  // on any stream.
  int counter() {
    static std::mutex lock;
    static unsigned long long owners[kCounters];
    static int taken = 0;
    auto capture = cudaStreamCaptureStatusNone;
    unsigned long long id = 0;
    keep(cudaStreamIsCapturing(stream_, &capture));
    if (capture != cudaStreamCaptureStatusNone) return -1;
    keep(cudaStreamGetId(stream_, &id));
    const std::lock_guard<std::mutex> locked(lock);
    for (int i = 0; i < taken; ++i) {
      if (owners[i] == id) return i;
    }
    if (taken == kCounters) return -1;
    owners[taken] = id;
    return taken++;
  }

  template <class... Arguments>
  void operator()(void (*kernel)(Arguments...), Grid grid, std::decay_t<Arguments>... arguments) {
    void* addresses[] = {&arguments...};
    if (!error_)
      keep(cudaLaunchKernel(reinterpret_cast<void*>(kernel), grid.blocks, grid.block, addresses,
                            grid.shared_bytes, stream_));
  }

  int64_t result() const { return -int64_t{error_}; }

 private:
  void keep(cudaError_t error) { error_ = error_ ? error_ : error; }

  cudaStream_t stream_;
  int device_, previous_ = 0;
  cudaError_t error_ = cudaSuccess;
};

}  // namespace vc
