#pragma once

#include <array>
#include <cstddef>  // Defines __GLIBC__.
#include <cstring>
#include <new>
#include <vector>

// One build runs on any processor, with the widest vectors that it has.
#if defined(__x86_64__) && defined(__GLIBC__)
#define WIDEST_VECTORS __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define WIDEST_VECTORS
#endif

namespace torchbeast {

using Vector = float __attribute__((vector_size(64)));
constexpr size_t kLanes = sizeof(Vector) / sizeof(float);

// In halves, because a loop over the lanes would add them one by one.
[[gnu::always_inline]] inline float sum_of(const Vector& lanes) {
  using Half = float __attribute__((vector_size(32)));
  using Quarter = float __attribute__((vector_size(16)));
  std::array<Half, 2> halves{};
  std::memcpy(halves.data(), &lanes, sizeof(lanes));
  const Half half = halves[0] + halves[1];
  std::array<Quarter, 2> quarters{};
  std::memcpy(quarters.data(), &half, sizeof(half));
  const Quarter last = quarters[0] + quarters[1];
  return (last[0] + last[2]) + (last[1] + last[3]);
}

template <typename T>
struct VectorAllocator {
  using value_type = T;
  static constexpr std::align_val_t kAlignment{sizeof(Vector)};

  T* allocate(size_t count) { return static_cast<T*>(operator new(count * sizeof(T), kAlignment)); }
  void deallocate(T* values, size_t /*count*/) { operator delete(values, kAlignment); }
  bool operator==(VectorAllocator /*other*/) const { return true; }
  bool operator!=(VectorAllocator /*other*/) const { return false; }
};

// A vector that straddles two cache lines takes twice as long to load.
using AlignedFloats = std::vector<float, VectorAllocator<float>>;

}  // namespace torchbeast
