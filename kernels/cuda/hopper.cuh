// The instructions of compute capability 9.0 that a matrix product needs: barriers in shared memory, the
// tensor memory accelerator (TMA), which copies tiles, and the tensor cores' wgmma. They need the target
// sm_90a.
//
// An address in shared memory is a 32-bit number here. A tile there has rows of 128 bytes, whose eight
// vectors are permuted by the row's number ("128-byte swizzle"), and starts at a multiple of 1024.
#pragma once

#include "cuda/pack.cuh"

namespace vc {

constexpr int kSwizzleBytes = 128, kTileAlignment = 1024;
constexpr int kSquareBytes = 64 * kSwizzleBytes;  // of 64 x 64 elements

// How both operands of a product lie in memory.
enum Major {
  kDepthAlongRows,    // left @ right.T
  kDepthDownColumns,  // left.T @ right; in shared memory, a tile is then a run of squares
};

// A CUtensorMap: how a matrix lies in global memory, and the size of the tiles that are copied.
struct alignas(64) TensorMap {
  uint64_t opaque[16];
};

VC_INLINE int block_in_cluster() {
  int rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

VC_INLINE void sync_cluster() { asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory"); }

// A warpgroup is four warps. All of its threads give up registers, or wait for more, together.
template <int N>
VC_INLINE void lower_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(N));
}
template <int N>
VC_INLINE void raise_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(N));
}

// An mbarrier. A phase ends once enough threads have arrived and all the expected bytes have been copied.
struct Barrier {
  uint32_t address;

  VC_INLINE void initialise(int arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }

  VC_INLINE void arrive_and_expect(int bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes)
                 : "memory");
  }

  // At the barrier with this address in any block of the cluster.
  VC_INLINE void arrive_in(int block) const {
    asm volatile(
        "{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1;"
        "mbarrier.arrive.shared::cluster.b64 _, [remote]; }" ::"r"(address),
        "r"(block)
        : "memory");
  }

  // Until the last phase of that parity has ended. At first, that of parity 1 has.
  VC_INLINE void wait(int parity) const {
    asm volatile(
        "{ .reg .pred ended; again: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;"
        "@!ended bra again; }" ::"r"(address),
        "r"(parity)
        : "memory");
  }
};

// What lies outside the matrix is loaded as 0, and is not stored.
VC_INLINE void load_tile(uint32_t to, const TensorMap& map, int row, int column, Barrier loaded) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], "
      "[%4];" ::"r"(to),
      "l"(&map), "r"(column), "r"(row), "r"(loaded.address)
      : "memory");
}

// The same into both blocks of a cluster, each of whose barriers counts the bytes.
VC_INLINE void load_tile_for_pair(uint32_t to, const TensorMap& map, int row, int column, Barrier loaded) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      " [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(to),
      "l"(&map), "r"(column), "r"(row), "r"(loaded.address), "h"(uint16_t(3))
      : "memory");
}

// Each thread that has written a tile calls this before the tile is stored.
VC_INLINE void publish_tile() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// The L2 cache drops such a tile first, and so keeps the operands.
VC_INLINE void store_tile(uint32_t from, const TensorMap& map, int row, int column) {
  asm volatile(
      "{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy;"
      "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group.L2::cache_hint [%1, {%2, %3}], [%0], policy;"
      "cp.async.bulk.commit_group; }" ::"r"(from),
      "l"(&map), "r"(column), "r"(row)
      : "memory");
}

// Until all but the last N of this thread's stores have read their shared memory.
template <int N>
VC_INLINE void wait_for_stores() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(N) : "memory");
}

// Has the L2 cache add two floats to global memory. It does not wait.
VC_INLINE void add_pair(float* to, float a, float b) {
  asm volatile("red.global.add.v2.f32 [%0], {%1, %2};" ::"l"(to), "f"(a), "f"(b) : "memory");
}

// A warp writes four 8 x 8 matrices of 16-bit elements. Lane l gives the address of row l % 8 of matrix l /
// 8, and holds a pair of each matrix's row l / 4.
VC_INLINE void store_matrices(uint32_t row_address, uint32_t a, uint32_t b, uint32_t c, uint32_t d) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row_address), "r"(a),
               "r"(b), "r"(c), "r"(d)
               : "memory");
}

// A warpgroup's 64 x 256 sums. Warp w has the rows from 16 w on.
struct Accumulator {
  float sum[128];

  // A thread has two rows. Its sum i of row r is in column own_start() + offset(i).
  static VC_INLINE int own_row(int r) { return threadIdx.x % 32 / 4 + 8 * r; }
  static VC_INLINE int own_start() { return threadIdx.x % 4 * 2; }
  static VC_INLINE int offset(int i) { return i / 2 * 8 + i % 2; }
  VC_INLINE float& at(int r, int i) { return sum[i / 2 * 4 + 2 * r + i % 2]; }

  // Starts to add the product of 64 rows by 256 columns of T, 64 deep. Unless it `adds`, the sums start at 0.
  // A narrow product has only the first 128 columns.
  template <class T, Major kMajor, bool kIsNarrow>
  VC_INLINE void multiply(uint32_t left, uint32_t right, bool adds) {
    constexpr int kStep = (kMajor == kDepthAlongRows ? 32 : 16 * kSwizzleBytes) >> 4;  // 16 deeper
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
    VC_EACH(k, 4)
      multiply_16<T, kMajor, kIsNarrow>(describe(left) + k * kStep, describe(right) + k * kStep,
                                        adds || k > 0);
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
  }

  // Until all but the last N products have ended. The sums can be read once none is left.
  template <int N>
  VC_INLINE void wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(N) : "memory");
    if (N == 0)
      VC_EACH(i, 128) asm volatile("" : "+f"(sum[i])::"memory");
  }

 private:
  // In units of 16 bytes: the address, the distance between squares, and that between groups of eight rows.
  // Then the swizzle.
  static VC_INLINE uint64_t describe(uint32_t tile) {
    const uint32_t low = (tile & 0x3ffff) >> 4 | kSquareBytes >> 4 << 16;
    return low | uint64_t{8 * kSwizzleBytes >> 4} << 32 | uint64_t{1} << 62;
  }

  // clang-format off
#define VC_FIRST_SUMS \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, " \
  "%21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, %32, %33, %34, %35, %36, %37, %38, %39, " \
  "%40, %41, %42, %43, %44, %45, %46, %47, %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, " \
  "%59, %60, %61, %62, %63"
#define VC_LAST_SUMS \
  "%64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, %80, %81, %82, " \
  "%83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, %96, %97, %98, %99, %100, %101, " \
  "%102, %103, %104, %105, %106, %107, %108, %109, %110, %111, %112, %113, %114, %115, %116, %117, " \
  "%118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define VC_SUMS_4(i) "+f"(sum[i]), "+f"(sum[i + 1]), "+f"(sum[i + 2]), "+f"(sum[i + 3])
#define VC_SUMS_16(i) VC_SUMS_4(i), VC_SUMS_4(i + 4), VC_SUMS_4(i + 8), VC_SUMS_4(i + 12)
#define VC_SUMS_64(i) VC_SUMS_16(i), VC_SUMS_16(i + 16), VC_SUMS_16(i + 32), VC_SUMS_16(i + 48)
#define VC_WGMMA(columns, type, sums) \
  asm volatile("{ .reg .pred adds; setp.ne.b32 adds, %130, 0;" \
               "wgmma.mma_async.sync.aligned.m64n" columns "k16.f32." type "." type \
               " {" sums "}, %128, %129, adds, 1, 1, %131, %131; }" \
               : VC_SUMS_64(0), VC_SUMS_64(64) : "l"(a), "l"(b), "r"(int(adds)), "n"(int(kMajor)))
  // clang-format on

  template <class T, Major kMajor, bool kIsNarrow>
  VC_INLINE void multiply_16(uint64_t a, uint64_t b, bool adds) {
    constexpr bool kIsBfloat = kIsSame<T, bf16>;
    if constexpr (kIsBfloat && kIsNarrow) VC_WGMMA("128", "bf16", VC_FIRST_SUMS);
    if constexpr (!kIsBfloat && kIsNarrow) VC_WGMMA("128", "f16", VC_FIRST_SUMS);
    if constexpr (kIsBfloat && !kIsNarrow) VC_WGMMA("256", "bf16", VC_FIRST_SUMS ", " VC_LAST_SUMS);
    if constexpr (!kIsBfloat && !kIsNarrow) VC_WGMMA("256", "f16", VC_FIRST_SUMS ", " VC_LAST_SUMS);
  }
};

}  // namespace vc
