// The k largest logits of each row, on CUDA. One block takes one row.
//
// 1. The block reads the row once, and notes only the maximum of each segment: a run of adjacent elements.
// 2. It chooses the k segments with the largest maxima, or a few more. An element of any other segment comes
//    after those k maxima, so it cannot be in the result.
// 3. It reads the chosen segments again, and collects the elements that are no smaller than their maxima's
//    threshold. Those are usually little more than k. If they are too many, as in a sorted row, a radix
//    select raises the threshold.
// 4. It sorts what it has collected, and writes the first k.
//
// The first step is most of the work, and costs the same whatever the values. The atomics are on integers,
// and the keys all differ, so the order in which threads arrive changes no result.
#pragma once

#include "cuda/pack.cuh"
#include "topk_common.h"

namespace vc {

constexpr int kTopkThreads = 256;

namespace topk_steps {

constexpr int kThreads = kTopkThreads, kWarpSize = 32;
constexpr unsigned kWholeWarp = 0xffffffffu;
constexpr int kDigitBits = 8, kDigits = 1 << kDigitBits;
static_assert(kDigits == kThreads, "each thread owns one bin of the histogram");

// The loads that a thread has in flight: of 16 bytes in the first read, and of one element in the second.
constexpr int kPackLoads = 4, kElementLoads = 4;
// A row is cut into at most 16 segments for each result, within these bounds. So the second read of a long
// row is a small part of it, and a small k does not pay for choosing among thousands.
constexpr int kSegmentsPerResult = 16, kMinSegments = 1024, kMaxSegments = 4096;
// The most keys that are sorted: a power of two.
constexpr int kMaxCandidates = 2 * kMaxK;

// Choosing a few more than k segments lets the radix select stop before it has broken every tie.
VC_INLINE constexpr int most_chosen(int k) { return k + k / 4 + 4; }

// The bin of a histogram that holds the k-th key.
struct Bin {
  int digit;
  int above, through;  // the keys in higher bins, without and with its own
};

struct Shared {
  union {
    uint32_t maxima[kMaxSegments];   // in steps 1 and 2, as `ordered_bits`
    Key candidates[kMaxCandidates];  // in steps 3 and 4
  };
  int chosen[most_chosen(kMaxK)];  // segments, in no order
  int histogram[kDigits];
  int warp_sums[kThreads / kWarpSize];
  Bin kth_bin;
  int collected;
};

// A row, cut into segments of 2^shift elements. The cuts lie on 16-byte boundaries, so that no pack straddles
// one. An element's position counts from the boundary before the row, which is `skew` elements away.
template <class T>
struct SegmentedRow {
  static constexpr int kPack = 16 / sizeof(T);
  const T* data;
  int length, skew, shift;

  VC_INLINE SegmentedRow(const T* start, int row_length, int k) : data(start), length(row_length) {
    skew = reinterpret_cast<uintptr_t>(start) % 16 / sizeof(T);
    shift = kPack == 8 ? 3 : 2;
    while (segments() > min(max(kSegmentsPerResult * k, kMinSegments), kMaxSegments)) ++shift;
  }

  VC_INLINE int segments() const { return ((skew + length - 1) >> shift) + 1; }
  VC_INLINE bool contains(int index) const { return index >= 0 && index < length; }

  VC_INLINE float at(int index) const {
    Pack<T, 1, kAligned> element;
    element.load(data + index);
    return element.get(0);
  }
};

VC_INLINE uint32_t ordered(float x) { return ordered_bits(__float_as_uint(x)); }

// Unlike fmaxf, it gives NaN if either is NaN.
VC_INLINE float max_or_nan(float a, float b) {
#if __CUDA_ARCH__ >= 800
  float larger;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(larger) : "f"(a), "f"(b));
  return larger;
#else
  return a > b || a != a ? a : b;
#endif
}

// Step 1: fills `shared.maxima`.
template <class T>
VC_INLINE void find_segment_maxima(Shared& shared, const SegmentedRow<T>& row) {
  constexpr int kPack = SegmentedRow<T>::kPack;
  const int thread = threadIdx.x;
  for (int segment = thread; segment < row.segments(); segment += kThreads) shared.maxima[segment] = 0;
  __syncthreads();

  // The packs from `first` up to `end` lie wholly inside the row.
  const int first = row.skew > 0, end = (row.skew + row.length) / kPack;
  const int lanes_per_segment = min((1 << row.shift) / kPack, kWarpSize);
  for (int batch = 0; batch < end; batch += kThreads * kPackLoads) {
    Pack<T, kPack, kAligned> packs[kPackLoads];
    VC_EACH(i, kPackLoads) {
      const int pack = batch + i * kThreads + thread;
      packs[i].fill(-kInf);
      if (pack >= first && pack < end) packs[i].load(row.data + (pack * kPack - row.skew));
    }
    uint32_t maximum[kPackLoads];
    VC_EACH(i, kPackLoads) {
      float largest = packs[i].get(0);
      VC_EACH(j, kPack - 1) largest = max_or_nan(largest, packs[i].get(j + 1));
      maximum[i] = ordered(largest);
    }
    for (int distance = 1; distance < lanes_per_segment; distance *= 2) {
      VC_EACH(i, kPackLoads) maximum[i] = max(maximum[i], __shfl_xor_sync(kWholeWarp, maximum[i], distance));
    }
    VC_EACH(i, kPackLoads) {
      const int pack = batch + i * kThreads + thread;
      if (pack < end && (thread & (lanes_per_segment - 1)) == 0) {
        atomicMax(&shared.maxima[pack * kPack >> row.shift], maximum[i]);
      }
    }
  }

  // The packs at both ends of the row may be partial, and are read one element at a time.
  if (thread < 2 * kPack) {
    const int position = thread < kPack ? thread : end * kPack + thread - kPack;
    if (row.contains(position - row.skew)) {
      atomicMax(&shared.maxima[position >> row.shift], ordered(row.at(position - row.skew)));
    }
  }
  __syncthreads();
}

// The sum of `x` over this thread and those before it. Another call has to wait for a barrier.
VC_INLINE int inclusive_sum(Shared& shared, int x) {
  const int lane = threadIdx.x % kWarpSize, warp = threadIdx.x / kWarpSize;
  VC_EACH(step, 5) {
    const int earlier = __shfl_up_sync(kWholeWarp, x, 1 << step);
    if (lane >= 1 << step) x += earlier;
  }
  if (lane == kWarpSize - 1) shared.warp_sums[warp] = x;
  __syncthreads();
  VC_EACH(other, kThreads / kWarpSize) x += other < warp ? shared.warp_sums[other] : 0;
  return x;
}

// In the two functions below, `for_each_key(visit)` calls `visit(key)` on this thread's share of some keys.

// A threshold that at least `k` and at most `most` of the keys reach. There have to be k keys or more.
//
// Each round counts the next digit of the keys that agree with the threshold so far, and appends that of the
// k-th key. The keys differ, so after the last digit exactly k would be left.
template <class ForEachKey>
VC_INLINE Key radix_select(Shared& shared, ForEachKey for_each_key, int k, int most) {
  const int own_digit = kDigits - 1 - threadIdx.x;
  Key threshold = 0;
  int above = 0;
  for (int shift = 64 - kDigitBits; shift >= 0; shift -= kDigitBits) {
    shared.histogram[own_digit] = 0;
    __syncthreads();
    for_each_key([&](Key key) {
      const Key digit = (key ^ threshold) >> shift;  // it is larger than any if an earlier digit differs
      if (digit < kDigits) atomicAdd(&shared.histogram[digit], 1);
    });
    __syncthreads();
    const int count = shared.histogram[own_digit], through = above + inclusive_sum(shared, count);
    if (through - count < k && k <= through) shared.kth_bin = {own_digit, through - count, through};
    __syncthreads();
    const Bin bin = shared.kth_bin;
    threshold |= Key(bin.digit) << shift;
    above = bin.above;
    if (bin.through <= most) break;
  }
  return threshold;
}

// Counts the keys that reach `threshold`, and calls `store(slot, key)` on the first `most` of them.
template <class ForEachKey, class Store>
VC_INLINE int collect(Shared& shared, ForEachKey for_each_key, Key threshold, int most, Store store) {
  if (threadIdx.x == 0) shared.collected = 0;
  __syncthreads();
  for_each_key([&](Key key) {
    if (key < threshold) return;
    const int slot = atomicAdd(&shared.collected, 1);
    if (slot < most) store(slot, key);
  });
  __syncthreads();
  const int count = shared.collected;
  __syncthreads();  // so that the next call cannot clear it first
  return count;
}

// The first `count` entries of `shared.chosen`, and a threshold that every key of the result reaches.
struct Choice {
  int count;
  Key threshold;
};

// Steps 1 and 2.
template <class T>
VC_INLINE Choice choose_segments(Shared& shared, const SegmentedRow<T>& row, int k) {
  const int segments = row.segments();
  if (segments <= most_chosen(k)) {
    for (int segment = threadIdx.x; segment < segments; segment += kThreads) shared.chosen[segment] = segment;
    __syncthreads();
    return {segments, 0};
  }
  find_segment_maxima(shared, row);
  const KeyFormat<T> format(segments);
  const auto for_each_key = [&](auto visit) {
    for (int segment = threadIdx.x; segment < segments; segment += kThreads) {
      visit(format.key(shared.maxima[segment], segment));
    }
  };
  const Key threshold = radix_select(shared, for_each_key, k, most_chosen(k));
  const auto store = [&](int slot, Key key) { shared.chosen[slot] = format.index(key); };
  return {collect(shared, for_each_key, threshold, most_chosen(k), store), format.without_index(threshold)};
}

// Step 3: fills `shared.candidates` with at least the k best keys, and returns their number.
template <class T>
VC_INLINE int collect_candidates(Shared& shared, const SegmentedRow<T>& row, const KeyFormat<T>& format,
                                 const Choice& choice, int k) {
  const int elements = choice.count << row.shift;
  const auto for_each_key = [&](auto visit) {
    for (int batch = threadIdx.x; batch < elements; batch += kThreads * kElementLoads) {
      int index[kElementLoads];
      float x[kElementLoads];
      VC_EACH(i, kElementLoads) {
        const int element = batch + i * kThreads, offset = element & ((1 << row.shift) - 1);
        index[i] = -1;
        if (element < elements)
          index[i] = (shared.chosen[element >> row.shift] << row.shift) + offset - row.skew;
        x[i] = row.at(row.contains(index[i]) ? index[i] : 0);  // with no branch, the loads overlap
      }
      VC_EACH(i, kElementLoads) {
        if (row.contains(index[i])) visit(format.key(ordered(x[i]), index[i]));
      }
    }
  };
  const auto store = [&](int slot, Key key) { shared.candidates[slot] = key; };
  const int count = collect(shared, for_each_key, choice.threshold, kMaxCandidates, store);
  if (count <= kMaxCandidates) return count;
  const Key threshold = radix_select(shared, for_each_key, k, kMaxCandidates);
  return collect(shared, for_each_key, threshold, kMaxCandidates, store);
}

// Step 4: a bitonic sort of `count` keys, largest first. It fills them up to a power of two.
VC_INLINE void sort_descending(Key* keys, int count) {
  int size = 1;
  while (size < count) size *= 2;
  for (int slot = count + threadIdx.x; slot < size; slot += kThreads) keys[slot] = 0;
  __syncthreads();
  for (int run = 2; run <= size; run *= 2) {
    for (int distance = run / 2; distance > 0; distance /= 2) {
      for (int pair = threadIdx.x; pair < size / 2; pair += kThreads) {
        const int left = 2 * pair - (pair & (distance - 1)), right = left + distance;
        const Key a = keys[left], b = keys[right];
        const bool descending = (left & run) == 0;
        if ((a < b) == descending) keys[left] = b, keys[right] = a;
      }
      __syncthreads();
    }
  }
}

}  // namespace topk_steps

// The grid has one block of kTopkThreads for each row.
template <class T>
VC_INLINE void topk(const TopkArguments& a) {
  using namespace topk_steps;
  __shared__ Shared shared;
  const SegmentedRow<T> row(row_start<T>(a, blockIdx.x), a.length, a.k);
  const KeyFormat<T> format(a.length);
  const Choice choice = choose_segments(shared, row, a.k);
  sort_descending(shared.candidates, collect_candidates(shared, row, format, choice, a.k));
  for (int i = threadIdx.x; i < a.k; i += kThreads) {
    const int index = format.index(shared.candidates[i]);
    const int64_t place = int64_t{blockIdx.x} * a.k + i;
    a.values[place] = row.at(index);  // the key has lost the sign of a zero
    a.ids[place] = index;
  }
}

}  // namespace vc
