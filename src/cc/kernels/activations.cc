#include "kernels/activations.h"

#include <cmath>
#include <cstring>

#include "kernels/kernels.h"
#include "kernels/vectors.h"

namespace torchbeast {
namespace {

constexpr float kEpsilon = 1e-5F;  // torch's.

// The mean of `term(at)` for each `at` below `width`.
template <typename Term>
[[gnu::always_inline]] inline float mean_of(size_t width, const Term& term) {
  Vector sum{};
  for (size_t start = 0; start < width; start += kLanes) {
    std::array<float, kLanes> terms{};
    for (size_t lane = 0; lane < kLanes; ++lane) terms[lane] = term(start + lane);
    Vector part{};
    std::memcpy(&part, terms.data(), sizeof(part));
    sum += part;
  }
  return sum_of(sum) / static_cast<float>(width);
}

// Returns the factor by which it has scaled them.
WIDEST_VECTORS float normalize(float* values, size_t width) {
  const float mean = mean_of(width, [=](size_t at) { return values[at]; });
  const float variance =
      mean_of(width, [=](size_t at) { return (values[at] - mean) * (values[at] - mean); });
  const float factor = 1 / std::sqrt(variance + kEpsilon);
  for (size_t at = 0; at < width; ++at) values[at] = (values[at] - mean) * factor;
  return factor;
}

// A NaN stays one.
WIDEST_VECTORS void relu(float* values, size_t count) {
  for (size_t at = 0; at < count; ++at) values[at] = values[at] < 0 ? 0 : values[at];
}

}  // namespace

void activate(Activation activation, float* values, size_t rows, size_t width) {
  if (activation == Activation::kNone) return;
  if (activation == Activation::kTanh) {
    tanh_of(values, values, rows * width);
    return;
  }
  for (float* row = values; row < values + (rows * width); row += width) {
    if (activation == Activation::kNormalizedRelu) normalize(row, width);
    relu(row, width);
  }
}

WIDEST_VECTORS void undo_relu(bool is_normalized, float* values, const float* gradient,
                              size_t width) {
  const auto passed = [=](size_t at) {
    const float slope = gradient[at];
    return values[at] <= 0 ? 0 : slope;
  };
  if (!is_normalized) {
    for (size_t at = 0; at < width; ++at) values[at] = passed(at);
    return;
  }
  const float factor = normalize(values, width);
  const float mean = mean_of(width, passed);
  const float along = mean_of(width, [=](size_t at) { return passed(at) * values[at]; });
  for (size_t at = 0; at < width; ++at) {
    values[at] = (passed(at) - mean - (values[at] * along)) * factor;
  }
}

}  // namespace torchbeast
