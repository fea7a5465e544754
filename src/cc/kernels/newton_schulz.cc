#include "kernels/newton_schulz.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>
#include <utility>

#include "kernels/instruction_sets.h"
#include "kernels/products.h"

namespace torchbeast {
namespace {

// result [width, pitch] = the transpose of `values` [depth, pitch] times those.
void write_gram(const float* values, size_t depth, size_t width, size_t pitch, float* result) {
  write_deep_product({width, depth, pitch, values, 1, pitch, values, result}, nullptr);
}

}  // namespace

void NewtonSchulz::apply(const float* matrix, size_t height, size_t width, float* result) const {
  // On the tall side up, no round needs a transpose.
  const size_t length = std::max(height, width);
  const size_t narrow = std::min(height, width);
  const size_t pitch = tiled_width(narrow);
  AlignedFloats tall(length * pitch);
  AlignedFloats next(tall.size());
  AlignedFloats gram(narrow * pitch);
  AlignedFloats factor(gram.size());
  if (height < width) {
    transpose(matrix, height, width, width, tall.data(), pitch);
  } else {
    for (size_t row = 0; row < height; ++row) {
      std::copy_n(matrix + (row * width), width, &tall[row * pitch]);
    }
  }
  const auto square = [](float value) { return double{value} * value; };
  const double squares =
      std::transform_reduce(matrix, matrix + (height * width), 0.0, std::plus<>(), square);
  const auto scale = static_cast<float>(1 / std::max(std::sqrt(squares), 1e-12));
  vectorized([&tall, scale, least = negligible](auto /*lanes*/) {
    for (float& value : tall) value = std::abs(value * scale) <= least ? 0 : value * scale;
  });

  for (size_t round = 0; round < rounds; ++round) {
    write_gram(tall.data(), length, narrow, pitch, gram.data());
    write_gram(gram.data(), narrow, narrow, pitch, factor.data());
    vectorized([&, third = coefficients[1], fifth = coefficients[2]](auto /*lanes*/) {
      std::transform(gram.begin(), gram.end(), factor.begin(), factor.begin(),
                     [=](float once, float twice) { return (third * once) + (fifth * twice); });
    });
    for (size_t at = 0; at < narrow; ++at) factor[at * (pitch + 1)] += coefficients[0];
    for (size_t top = 0; top < length; top += kBlock) {
      write_deep_product({std::min(kBlock, length - top), narrow, pitch, &tall[top * pitch], pitch,
                          1, factor.data(), &next[top * pitch]},
                         nullptr);
    }
    std::swap(tall, next);
  }

  if (height < width) {
    transpose(tall.data(), length, narrow, pitch, result, length);
  } else {
    for (size_t row = 0; row < height; ++row) {
      std::copy_n(&tall[row * pitch], width, result + (row * width));
    }
  }
}

}  // namespace torchbeast
