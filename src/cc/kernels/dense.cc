#include "kernels/dense.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <vector>

#include "kernels/kernels.h"
#include "kernels/vectors.h"

namespace torchbeast {
namespace {

using Vector = float __attribute__((vector_size(64)));
constexpr size_t kLanes = sizeof(Vector) / sizeof(float);
constexpr size_t kVectors = kDenseWidth / kLanes;
constexpr size_t kTileRows = 4;
constexpr size_t kBlockRows = 64;

// sum [rows, width] += left [rows, depth] * right [depth, width]. Only `left` may be strided.
struct Product {
  size_t rows, depth, width;
  const float* left;
  size_t row_stride, depth_stride;
  const float* right;
  float* sum;
};

// The whole tile stays in registers.
template <size_t Rows>
[[gnu::always_inline]] inline void add_tile(const Product& in, size_t top, size_t start) {
  std::array<std::array<Vector, kVectors>, Rows> tile{};
  for (size_t at = 0; at < in.depth; ++at) {
    for (size_t part = 0; part < kVectors; ++part) {
      Vector right{};
      std::memcpy(&right, in.right + (at * in.width) + start + (part * kLanes), sizeof(right));
      for (size_t row = 0; row < Rows; ++row) {
        tile[row][part] += right * in.left[((top + row) * in.row_stride) + (at * in.depth_stride)];
      }
    }
  }
  for (size_t row = 0; row < Rows; ++row) {
    for (size_t part = 0; part < kVectors; ++part) {
      float* target = in.sum + ((top + row) * in.width) + start + (part * kLanes);
      Vector sum{};
      std::memcpy(&sum, target, sizeof(sum));
      sum += tile[row][part];
      std::memcpy(target, &sum, sizeof(sum));
    }
  }
}

WIDEST_VECTORS void add_product(const Product in) {
  for (size_t start = 0; start < in.width; start += kDenseWidth) {
    size_t top = 0;
    for (; top + kTileRows <= in.rows; top += kTileRows) add_tile<kTileRows>(in, top, start);
    for (; top < in.rows; ++top) add_tile<1>(in, top, start);
  }
}

// Carries `gradient` [rows, width] back through tanh, and adds each row of that to `total`.
WIDEST_VECTORS void undo_tanh(const float* result, const float* gradient, size_t rows, size_t width,
                              float* __restrict before, float* __restrict total) {
  for (size_t start = 0; start < rows * width; start += width) {
    for (size_t column = 0; column < width; ++column) {
      const size_t at = start + column;
      before[at] = gradient[at] * (1 - (result[at] * result[at]));
      total[column] += before[at];
    }
  }
}

WIDEST_VECTORS void write_dots(const Dense& layer, const float* bias, float* result) {
  using Half = float __attribute__((vector_size(32)));
  using Quarter = float __attribute__((vector_size(16)));
  for (size_t row = 0; row < layer.rows; ++row) {
    for (size_t output = 0; output < layer.outputs; ++output) {
      Vector sum{};
      for (size_t at = 0; at < layer.inputs; at += kLanes) {
        Vector left{};
        Vector right{};
        std::memcpy(&left, layer.input + (row * layer.inputs) + at, sizeof(left));
        std::memcpy(&right, layer.weight + (output * layer.inputs) + at, sizeof(right));
        sum += left * right;
      }
      // In halves, because a loop over the lanes would add them one by one.
      std::array<Half, 2> halves{};
      std::memcpy(halves.data(), &sum, sizeof(sum));
      const Half half = halves[0] + halves[1];
      std::array<Quarter, 2> quarters{};
      std::memcpy(quarters.data(), &half, sizeof(half));
      const Quarter last = quarters[0] + quarters[1];
      *result++ = bias[output] + ((last[0] + last[2]) + (last[1] + last[3]));
    }
  }
}

void transpose(const float* matrix, size_t height, size_t width, float* result) {
  for (size_t column = 0; column < width; ++column) {
    for (size_t row = 0; row < height; ++row) *result++ = matrix[(row * width) + column];
  }
}

}  // namespace

void dense_tanh(const Dense& layer, const float* bias, float* result) {
  const auto [rows, inputs, outputs, input, weight] = layer;
  std::vector<float> by_input(inputs * outputs);
  transpose(weight, outputs, inputs, by_input.data());
  for (size_t top = 0; top < rows; top += kBlockRows) {
    const size_t count = std::min(kBlockRows, rows - top);
    float* block = result + (top * outputs);
    for (size_t row = 0; row < count; ++row) std::copy_n(bias, outputs, block + (row * outputs));
    add_product(
        {count, inputs, outputs, input + (top * inputs), inputs, 1, by_input.data(), block});
    tanh_of(block, block, count * outputs);
  }
}

void narrow_dense(const Dense& layer, const float* bias, float* result) {
  write_dots(layer, bias, result);
}

void dense_tanh_gradients(const Dense& layer, const float* result, const float* gradient,
                          const DenseGradients& out) {
  const auto [rows, inputs, outputs, input, weight] = layer;
  std::vector<float> by_input(inputs * outputs);
  std::vector<float> before(kBlockRows * outputs);
  std::fill_n(out.bias, outputs, 0.0F);
  for (size_t top = 0; top < rows; top += kBlockRows) {
    const size_t count = std::min(kBlockRows, rows - top);
    undo_tanh(result + (top * outputs), gradient + (top * outputs), count, outputs, before.data(),
              out.bias);
    add_product({inputs, count, outputs, input + (top * inputs), 1, inputs, before.data(),
                 by_input.data()});
    if (out.input == nullptr) continue;
    float* block = out.input + (top * inputs);
    std::fill_n(block, count * inputs, 0.0F);
    add_product({count, outputs, inputs, before.data(), outputs, 1, weight, block});
  }
  transpose(by_input.data(), inputs, outputs, out.weight);
}

void narrow_dense_gradients(const Dense& layer, const float* gradient, const DenseGradients& out) {
  const auto [rows, inputs, outputs, input, weight] = layer;
  std::fill_n(out.weight, outputs * inputs, 0.0F);
  std::fill_n(out.bias, outputs, 0.0F);
  for (size_t top = 0; top < rows; top += kBlockRows) {
    const size_t count = std::min(kBlockRows, rows - top);
    const float* own = gradient + (top * outputs);
    for (size_t row = 0; row < count; ++row) {
      for (size_t at = 0; at < outputs; ++at) out.bias[at] += own[(row * outputs) + at];
    }
    add_product({outputs, count, inputs, own, 1, outputs, input + (top * inputs), out.weight});
    float* block = out.input + (top * inputs);
    std::fill_n(block, count * inputs, 0.0F);
    add_product({count, outputs, inputs, own, outputs, 1, weight, block});
  }
}

}  // namespace torchbeast
