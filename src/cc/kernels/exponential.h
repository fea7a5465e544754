// Functions of e^x that a compiler can vectorise, as it cannot those of the standard library.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>

namespace torchbeast {

// For |x| < 80: 2^n times a Taylor series.
[[gnu::always_inline]] inline float small_exp(float x) {
  constexpr float kLog2E = 1.44269504F;
  constexpr float kLn2 = 0.69314718F;
  // Adding 1.5 * 2^23 rounds to a whole number, and leaves it in the lowest bits.
  constexpr float kRounder = 12582912.0F;
  const float shifted = (x * kLog2E) + kRounder;
  const float rest = x - ((shifted - kRounder) * kLn2);
  // Not a loop, which might be left rolled, and then the caller's would not be vectorised.
  const float tail = (((rest * (1.0F / 720)) + (1.0F / 120)) * rest) + (1.0F / 24);
  const float middle = (((tail * rest) + (1.0F / 6)) * rest) + 0.5F;
  const float series = (((middle * rest) + 1) * rest) + 1;
  uint32_t bits = 0;
  std::memcpy(&bits, &shifted, sizeof(bits));
  bits = (bits + 127) << 23U;
  float power = 0;
  std::memcpy(&power, &bits, sizeof(power));
  return series * power;
}

// These two are within 3e-7 of the true ones. A NaN stays one.
[[gnu::always_inline]] inline float quick_sigmoid(float x) {
  return 1 / (small_exp(std::min(std::max(-x, -30.0F), 30.0F)) + 1);
}

[[gnu::always_inline]] inline float quick_tanh(float x) {
  // Below this, the difference would lose more digits than x lacks of its tanh.
  constexpr float kNearZero = 0.006F;
  const float far = 1 - (2 * quick_sigmoid(-2 * x));
  return std::abs(x) < kNearZero ? x : far;
}

}  // namespace torchbeast
