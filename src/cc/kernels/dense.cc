#include "kernels/dense.h"

#include <algorithm>
#include <cstring>

#include "kernels/instruction_sets.h"

namespace torchbeast {
namespace {

// Carries `gradient` [rows, width] back through tanh, and adds each row of that to `total`.
[[gnu::always_inline]] inline void undo_tanh(const float* result, const float* gradient,
                                             size_t rows, size_t width, float* __restrict before,
                                             float* __restrict total) {
  for (size_t start = 0; start < rows * width; start += width) {
    for (size_t column = 0; column < width; ++column) {
      const size_t at = start + column;
      before[at] = gradient[at] * (1 - (result[at] * result[at]));
      total[column] += before[at];
    }
  }
}

template <typename Lanes>
[[gnu::always_inline]] inline void write_dots(const Dense& layer, const float* bias,
                                              float* result) {
  using Vector = typename Lanes::Vector;
  for (size_t row = 0; row < layer.rows; ++row) {
    for (size_t output = 0; output < layer.outputs; ++output) {
      Vector sum{};
      for (size_t at = 0; at < layer.inputs; at += Lanes::kCount) {
        Vector left{};
        Vector right{};
        std::memcpy(&left, layer.input + (row * layer.inputs) + at, sizeof(left));
        std::memcpy(&right, layer.weight + (output * layer.inputs) + at, sizeof(right));
        sum += left * right;
      }
      *result++ = bias[output] + sum_of(sum);
    }
  }
}

}  // namespace

AlignedFloats packed(const float* weight, size_t outputs, size_t inputs) {
  AlignedFloats by_input(inputs * outputs);
  transpose(weight, outputs, inputs, by_input.data());
  return by_input;
}

void packed_dense(const Dense& layer, const float* bias, Activation activation, float* result) {
  const auto [rows, inputs, outputs, input, by_input] = layer;
  for (size_t top = 0; top < rows; top += kBlock) {
    const size_t count = std::min(kBlock, rows - top);
    float* block = result + (top * outputs);
    const float* own = input + (top * inputs);
    write_product({count, std::min(kBlock, inputs), outputs, own, inputs, 1, by_input, block},
                  bias);
    for (size_t first = kBlock; first < inputs; first += kBlock) {
      add_product({count, std::min(kBlock, inputs - first), outputs, own + first, inputs, 1,
                   by_input + (first * outputs), block});
    }
    activate(activation, block, count, outputs);
  }
}

void dense_tanh(const Dense& layer, const float* bias, float* result) {
  const auto [rows, inputs, outputs, input, weight] = layer;
  const AlignedFloats by_input = packed(weight, outputs, inputs);
  packed_dense({rows, inputs, outputs, input, by_input.data()}, bias, Activation::kTanh, result);
}

void narrow_dense(const Dense& layer, const float* bias, float* result) {
  vectorized([=](auto lanes) { write_dots<decltype(lanes)>(layer, bias, result); });
}

void dense_tanh_gradients(const Dense& layer, const float* result, const float* gradient,
                          const DenseGradients& out) {
  const auto [rows, inputs, outputs, input, weight] = layer;
  AlignedFloats by_input(inputs * outputs);
  AlignedFloats before(kBlock * outputs);
  std::fill_n(out.bias, outputs, 0.0F);
  for (size_t top = 0; top < rows; top += kBlock) {
    const size_t count = std::min(kBlock, rows - top);
    vectorized([&, width = outputs](auto /*lanes*/) {
      undo_tanh(result + (top * width), gradient + (top * width), count, width, before.data(),
                out.bias);
    });
    add_product({inputs, count, outputs, input + (top * inputs), 1, inputs, before.data(),
                 by_input.data()});
    if (out.input == nullptr) continue;
    float* block = out.input + (top * inputs);
    write_product({count, outputs, inputs, before.data(), outputs, 1, weight, block});
  }
  transpose(by_input.data(), inputs, outputs, out.weight);
}

void narrow_dense_gradients(const Dense& layer, const float* gradient, const DenseGradients& out) {
  const auto [rows, inputs, outputs, input, weight] = layer;
  std::fill_n(out.weight, outputs * inputs, 0.0F);
  std::fill_n(out.bias, outputs, 0.0F);
  for (size_t top = 0; top < rows; top += kBlock) {
    const size_t count = std::min(kBlock, rows - top);
    const float* own = gradient + (top * outputs);
    for (size_t row = 0; row < count; ++row) {
      for (size_t at = 0; at < outputs; ++at) out.bias[at] += own[(row * outputs) + at];
    }
    add_product({outputs, count, inputs, own, 1, outputs, input + (top * inputs), out.weight});
    float* block = out.input + (top * inputs);
    write_product({count, outputs, inputs, own, outputs, 1, weight, block});
  }
}

}  // namespace torchbeast
