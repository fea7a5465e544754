// One build runs on any processor, with the widest vectors that it has.
#pragma once

#include <atomic>
#include <cstdint>

#include "kernels/vectors.h"

namespace torchbeast {

// Each includes those before it. kPortable is right anywhere, but its products are slow.
enum class InstructionSet : uint8_t { kPortable, kAvx2, kAvx512 };

inline InstructionSet widest_instruction_set() noexcept {
#ifdef __x86_64__
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx512f")) return InstructionSet::kAvx512;
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return InstructionSet::kAvx2;
#endif
  return InstructionSet::kPortable;
}

// Only tests lower it.
inline std::atomic<InstructionSet> instruction_set_in_use = widest_instruction_set();

#ifdef __x86_64__
template <typename Work>
[[gnu::target("avx512f"), gnu::flatten]] auto with_avx512(Work work) {
  return work(SixteenLanes{});
}

template <typename Work>
[[gnu::target("avx2,fma"), gnu::flatten]] auto with_avx2(Work work) {
  return work(EightLanes{});
}
#endif

// Calls `work(lanes)`, compiled for the set in use. What `work` calls must be inlined to gain.
template <typename Work>
auto vectorized(Work work) {
#ifdef __x86_64__
  const InstructionSet in_use = instruction_set_in_use.load(std::memory_order_relaxed);
  if (in_use == InstructionSet::kAvx512) return with_avx512(work);
  if (in_use == InstructionSet::kAvx2) return with_avx2(work);
#endif
  // As for AVX-512, so that a processor without it still tests those tiles.
  return work(SixteenLanes{});
}

}  // namespace torchbeast
