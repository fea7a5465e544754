#include "kernels/activations.h"

#include <cmath>
#include <cstring>

#include "kernels/instruction_sets.h"
#include "kernels/kernels.h"

namespace torchbeast {
namespace {

constexpr float kEpsilon = 1e-5F;  // torch's.

// The mean of `term(at)` for each `at` below `width`.
template <typename Lanes, typename Term>
[[gnu::always_inline]] inline float mean_of(size_t width, const Term& term) {
  typename Lanes::Vector sum{};
  for (size_t start = 0; start < width; start += Lanes::kCount) {
    std::array<float, Lanes::kCount> terms{};
    for (size_t lane = 0; lane < Lanes::kCount; ++lane) terms[lane] = term(start + lane);
    typename Lanes::Vector part{};
    std::memcpy(&part, terms.data(), sizeof(part));
    sum += part;
  }
  return sum_of(sum) / static_cast<float>(width);
}

// Returns the factor by which it has scaled them.
template <typename Lanes>
[[gnu::always_inline]] inline float normalize(float* values, size_t width) {
  const float mean = mean_of<Lanes>(width, [=](size_t at) { return values[at]; });
  const float variance =
      mean_of<Lanes>(width, [=](size_t at) { return (values[at] - mean) * (values[at] - mean); });
  const float factor = 1 / std::sqrt(variance + kEpsilon);
  for (size_t at = 0; at < width; ++at) values[at] = (values[at] - mean) * factor;
  return factor;
}

// A NaN stays one.
[[gnu::always_inline]] inline void relu(float* values, size_t count) {
  for (size_t at = 0; at < count; ++at) values[at] = values[at] < 0 ? 0 : values[at];
}

}  // namespace

void activate(Activation activation, float* values, size_t rows, size_t width) {
  if (activation == Activation::kNone) return;
  if (activation == Activation::kTanh) {
    tanh_of(values, values, rows * width);
    return;
  }
  vectorized([=](auto lanes) {
    for (float* row = values; row < values + (rows * width); row += width) {
      if (activation == Activation::kNormalizedRelu) normalize<decltype(lanes)>(row, width);
      relu(row, width);
    }
  });
}

void undo_relu(bool is_normalized, float* values, const float* gradient, size_t width) {
  const auto passed = [=](size_t at) {
    const float slope = gradient[at];
    return values[at] <= 0 ? 0 : slope;
  };
  vectorized([=](auto lanes) {
    using Lanes = decltype(lanes);
    if (!is_normalized) {
      for (size_t at = 0; at < width; ++at) values[at] = passed(at);
      return;
    }
    const float factor = normalize<Lanes>(values, width);
    const float mean = mean_of<Lanes>(width, passed);
    const float along = mean_of<Lanes>(width, [=](size_t at) { return passed(at) * values[at]; });
    for (size_t at = 0; at < width; ++at) {
      values[at] = (passed(at) - mean - (values[at] * along)) * factor;
    }
  });
}

}  // namespace torchbeast
