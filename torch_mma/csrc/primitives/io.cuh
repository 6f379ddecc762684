// Moving data 16 bytes at a time. `Vector` itself is in base.cuh.
#pragma once

#include <ptx/io.cuh>

namespace torch_mma {

using ptx::load;
using ptx::load_cache_global;
using ptx::store;
using ptx::store_cache_global;

constexpr int kVectorBytes = 16;
template <class T>
constexpr int kVectorSize = kVectorBytes / sizeof(T);
template <class T>
using WideVector = Vector<T, kVectorSize<T>>;

template <int kSize, class T>
TORCH_MMA_DEVICE Vector<T, kSize> broadcast(const T& value) {
  Vector<T, kSize> vector;
#pragma unroll
  for (int i = 0; i < kSize; i++) vector[i] = value;
  return vector;
}

// Cuts `length` elements at any address into a ragged head, aligned vectors, and a ragged tail.
//
//   | . . h h | v v v v | v v v v | t . . . |     head = 2, vectors = 2, tail_start = 10
template <class T>
struct AlignedRun {
  int head, vectors, tail_start;
  const WideVector<T>* body;

  TORCH_MMA_DEVICE AlignedRun(const T* first, int length) {
    const u32 gap = static_cast<u32>(-reinterpret_cast<u64>(first)) % kVectorBytes;
    head = smaller<int>(gap / sizeof(T), length);
    vectors = static_cast<u32>(length - head) / kVectorSize<T>;
    tail_start = head + vectors * kVectorSize<T>;
    body = reinterpret_cast<const WideVector<T>*>(first + head);
  }
};

}  // namespace torch_mma
