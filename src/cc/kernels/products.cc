#include "kernels/products.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "kernels/instruction_sets.h"

namespace torchbeast {
namespace {

// What a product is added to. Null is zero.
struct Initial {
  const float* rows;
  size_t stride;
};

// The whole tile stays in registers.
template <typename Lanes, size_t Rows, size_t Vectors>
[[gnu::always_inline]] inline void add_tile(const Product& in, Initial initial, size_t top,
                                            size_t start) {
  using Vector = typename Lanes::Vector;
  std::array<std::array<Vector, Vectors>, Rows> tile{};
  for (size_t at = 0; at < in.depth; ++at) {
    std::array<Vector, Vectors> right{};
    for (size_t part = 0; part < Vectors; ++part) {
      const size_t column = start + (part * Lanes::kCount);
      std::memcpy(&right[part], in.right + (at * in.width) + column, sizeof(Vector));
    }
    for (size_t row = 0; row < Rows; ++row) {
      const float left = in.left[((top + row) * in.row_stride) + (at * in.depth_stride)];
      for (size_t part = 0; part < Vectors; ++part) tile[row][part] += right[part] * left;
    }
  }
  for (size_t row = 0; row < Rows; ++row) {
    for (size_t part = 0; part < Vectors; ++part) {
      const size_t column = start + (part * Lanes::kCount);
      Vector sum{};
      if (initial.rows != nullptr) {
        std::memcpy(&sum, initial.rows + ((top + row) * initial.stride) + column, sizeof(sum));
      }
      sum += tile[row][part];
      std::memcpy(in.sum + ((top + row) * in.sum_stride) + column, &sum, sizeof(sum));
    }
  }
}

// Fills kDenseWidth columns, from `top` down as far as whole tiles reach. Returns that row.
template <typename Lanes, size_t Rows, size_t Vectors>
[[gnu::always_inline]] inline size_t add_tiles(const Product& in, Initial initial, size_t top,
                                               size_t start) {
  static_assert(kDenseWidth % (Vectors * Lanes::kCount) == 0);
  for (; top + Rows <= in.rows; top += Rows) {
    for (size_t column = 0; column < kDenseWidth; column += Vectors * Lanes::kCount) {
      add_tile<Lanes, Rows, Vectors>(in, initial, top, start + column);
    }
  }
  return top;
}

void multiply(const Product& product, Initial initial) {
  vectorized([in = product, initial](auto lanes) {
    using Lanes = decltype(lanes);
    for (size_t start = 0; start < in.width; start += kDenseWidth) {
      size_t top = 0;
      if constexpr (Lanes::kCount == EightLanes::kCount) {  // AVX2 has 16 registers, not 32.
        top = add_tiles<Lanes, 6, 2>(in, initial, top, start);
        top = add_tiles<Lanes, 4, 2>(in, initial, top, start);
      } else {
        top = add_tiles<Lanes, 4, 4>(in, initial, top, start);
      }
      add_tiles<Lanes, 1, 4>(in, initial, top, start);
    }
  });
}

}  // namespace

void add_product(const Product& in) { multiply(in, {in.sum, in.sum_stride}); }

void write_product(const Product& in, const float* first_row) { multiply(in, {first_row, 0}); }

void write_deep_product(const Product& in, const float* first_row) {
  for (size_t first = 0; first < in.depth; first += kBlock) {
    Product part = in;
    part.depth = std::min(kBlock, in.depth - first);
    part.left += first * in.depth_stride;
    part.right += first * in.width;
    multiply(part, first == 0 ? Initial{first_row, 0} : Initial{in.sum, in.sum_stride});
  }
}

// In strips, because the rows of a wide matrix would evict each other from the cache.
void transpose(const float* matrix, size_t height, size_t width, size_t stride, float* result,
               size_t result_stride) {
  constexpr size_t kStripRows = 8;
  for (size_t top = 0; top < height; top += kStripRows) {
    for (size_t column = 0; column < width; ++column) {
      for (size_t row = top; row < std::min(top + kStripRows, height); ++row) {
        result[(column * result_stride) + row] = matrix[(row * stride) + column];
      }
    }
  }
}

}  // namespace torchbeast
