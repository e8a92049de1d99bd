// Reads a contiguous tensor and does next to nothing with it: the benchmarks' measure of read bandwidth.
// It shares no code with the traversals, so that a slow traversal cannot lower its own yardstick.
#pragma once

namespace vc {

// `seen` depends on every load and is almost never written, which keeps the loads and adds no traffic.
constexpr uint32_t kRare = 0x9e3779b9u;

#ifdef __CUDACC__
constexpr int kReadThreads = 512, kReadLoads = 4;

__global__ void __launch_bounds__(kReadThreads) read_vectors(const uint4* data, int64_t count, float* seen) {
  const int64_t first = int64_t{blockIdx.x} * kReadThreads * kReadLoads + threadIdx.x;
  uint32_t mixed = 0;
  VC_EACH(i, kReadLoads) {
    const uint4 v = __ldcs(data + least(first + i * kReadThreads, count - 1));
    mixed ^= v.x ^ v.y ^ v.z ^ v.w;
  }
  if (mixed == kRare) *seen = 1;
}

inline int64_t read_all(const vc_call& call, int64_t count) {
  Launcher launch(call);
  const Grid grid(ceil_div(count, kReadThreads * kReadLoads), kReadThreads);
  launch(read_vectors, grid, static_cast<const uint4*>(call.tensors[0]), count,
         static_cast<float*>(call.value));
  return launch.result();
}
#else
inline int64_t read_all(const vc_call& call, int64_t count) {
  const int64_t words = 4 * count, span = 65536;
  in_parallel(call, ceil_div(words, span), words, [&](int64_t task) {
    const uint32_t* data = static_cast<const uint32_t*>(call.tensors[0]);
    uint32_t mixed = 0;
    for (int64_t i = task * span, end = least(i + span, words); i < end; ++i) mixed ^= data[i];
    if (mixed == kRare) __atomic_store_n(static_cast<uint32_t*>(call.value), 0, __ATOMIC_RELAXED);
  });
  return 0;
}
#endif

}  // namespace vc

// Reads the whole 16-byte vectors among `length` floats, which start on a 16-byte boundary.
VC_EXPORT int64_t vc_reduce(const vc_layout* layout, const vc_call* call) {
  return layout->length < 4 ? 0 : vc::read_all(*call, layout->length / 4);
}
