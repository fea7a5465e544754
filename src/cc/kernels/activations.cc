#include "kernels/activations.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "kernels/exponential.h"
#include "kernels/instruction_sets.h"

namespace torchbeast {
namespace {

constexpr float kEpsilon = 1e-5F;  // torch's.

// The sum of `term(at)` for each `at` below `width`.
template <typename Lanes, typename Term>
[[gnu::always_inline]] inline float sum_over(size_t width, const Term& term) {
  typename Lanes::Vector sum{};
  for (size_t start = 0; start < width; start += Lanes::kCount) {
    std::array<float, Lanes::kCount> terms{};
    for (size_t lane = 0; lane < Lanes::kCount; ++lane) terms[lane] = term(start + lane);
    typename Lanes::Vector part{};
    std::memcpy(&part, terms.data(), sizeof(part));
    sum += part;
  }
  return sum_of(sum);
}

template <typename Lanes, typename Term>
[[gnu::always_inline]] inline float mean_of(size_t width, const Term& term) {
  return sum_over<Lanes>(width, term) / static_cast<float>(width);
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
    vectorized([=](auto /*lanes*/) {
      for (size_t at = 0; at < rows * width; ++at) values[at] = quick_tanh(values[at]);
    });
    return;
  }
  vectorized([=](auto lanes) {
    for (float* row = values; row < values + (rows * width); row += width) {
      if (activation == Activation::kNormalizedRelu) normalize<decltype(lanes)>(row, width);
      relu(row, width);
    }
  });
}

void undo_activation(Activation activation, const float* result, float* gradient, size_t count) {
  vectorized([=](auto /*lanes*/) {
    if (activation == Activation::kTanh) {
      for (size_t at = 0; at < count; ++at) gradient[at] *= 1 - (result[at] * result[at]);
    } else if (activation == Activation::kRelu) {
      for (size_t at = 0; at < count; ++at) {
        const float slope = gradient[at];
        gradient[at] = result[at] <= 0 ? 0 : slope;
      }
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

void LayerNorm::apply(float* values, size_t rows, float* kept) const {
  vectorized([=, norm = *this](auto lanes) {
    using Lanes = decltype(lanes);
    const auto count = static_cast<float>(norm.width);
    for (size_t row = 0; row < rows; ++row) {
      float* own = values + (row * norm.stride);
      float* unit = kept + (row * norm.stride);
      const float mean = sum_over<Lanes>(norm.stride, [=](size_t at) { return own[at]; }) / count;
      for (size_t at = 0; at < norm.stride; ++at) unit[at] = (own[at] - mean) * norm.is_used[at];
      const auto square = [=](size_t at) { return unit[at] * unit[at]; };
      const float factor =
          1 / std::sqrt((sum_over<Lanes>(norm.stride, square) / count) + norm.epsilon);
      for (size_t at = 0; at < norm.stride; ++at) unit[at] *= factor;
      for (size_t at = 0; at < norm.stride; ++at) {
        own[at] = (unit[at] * norm.gain[at]) + norm.shift[at];
      }
      kept[(rows * norm.stride) + row] = factor;
    }
  });
}

void LayerNorm::undo(const float* kept, size_t rows, float* gradient, float* of_gain,
                     float* of_shift) const {
  vectorized([=, norm = *this](auto lanes) {
    using Lanes = decltype(lanes);
    const auto count = static_cast<float>(norm.width);
    for (size_t row = 0; row < rows; ++row) {
      float* own = gradient + (row * norm.stride);
      const float* unit = kept + (row * norm.stride);
      for (size_t at = 0; at < norm.stride; ++at) of_gain[at] += own[at] * unit[at];
      for (size_t at = 0; at < norm.stride; ++at) of_shift[at] += own[at];
      for (size_t at = 0; at < norm.stride; ++at) own[at] *= norm.gain[at];
      const float mean = sum_over<Lanes>(norm.stride, [=](size_t at) { return own[at]; }) / count;
      const float along =
          sum_over<Lanes>(norm.stride, [=](size_t at) { return own[at] * unit[at]; }) / count;
      const float factor = kept[(rows * norm.stride) + row];
      for (size_t at = 0; at < norm.stride; ++at) {
        own[at] = (own[at] - mean - (unit[at] * along)) * factor * norm.is_used[at];
      }
    }
  });
}

}  // namespace torchbeast
