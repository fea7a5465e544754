#pragma once

#include <array>
#include <cstddef>
#include <cstring>
#include <new>
#include <vector>

namespace torchbeast {

// A tag for each size of vector. Kernels are templates over them: see instruction_sets.h.
struct SixteenLanes {
  using Vector = float __attribute__((vector_size(64)));
  static constexpr size_t kCount = 16;
};

struct EightLanes {
  using Vector = float __attribute__((vector_size(32)));
  static constexpr size_t kCount = 8;
};

// A multiple of this fills vectors of either size.
constexpr size_t kLanes = SixteenLanes::kCount;

// In halves, because a loop over the lanes would add them one by one.
[[gnu::always_inline]] inline float sum_of(const EightLanes::Vector& lanes) {
  using Half = float __attribute__((vector_size(16)));
  std::array<Half, 2> halves{};
  std::memcpy(halves.data(), &lanes, sizeof(lanes));
  const Half last = halves[0] + halves[1];
  return (last[0] + last[2]) + (last[1] + last[3]);
}

[[gnu::always_inline]] inline float sum_of(const SixteenLanes::Vector& lanes) {
  std::array<EightLanes::Vector, 2> halves{};
  std::memcpy(halves.data(), &lanes, sizeof(lanes));
  return sum_of(halves[0] + halves[1]);
}

template <typename T>
struct VectorAllocator {
  using value_type = T;
  static constexpr std::align_val_t kAlignment{kLanes * sizeof(float)};

  T* allocate(size_t count) { return static_cast<T*>(operator new(count * sizeof(T), kAlignment)); }
  void deallocate(T* values, size_t /*count*/) { operator delete(values, kAlignment); }
  bool operator==(VectorAllocator /*other*/) const { return true; }
  bool operator!=(VectorAllocator /*other*/) const { return false; }
};

// A vector that straddles two cache lines takes twice as long to load.
using AlignedFloats = std::vector<float, VectorAllocator<float>>;

}  // namespace torchbeast
