#include "kernels/products.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "kernels/vectors.h"

namespace torchbeast {
namespace {

constexpr size_t kVectors = kDenseWidth / kLanes;
constexpr size_t kTileRows = 4;

// What a product is added to. Null is zero.
struct Initial {
  const float* rows;
  size_t stride;
};

// The whole tile stays in registers.
template <size_t Rows>
[[gnu::always_inline]] inline void add_tile(const Product& in, Initial initial, size_t top,
                                            size_t start) {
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
      const size_t column = start + (part * kLanes);
      Vector sum{};
      if (initial.rows != nullptr) {
        std::memcpy(&sum, initial.rows + ((top + row) * initial.stride) + column, sizeof(sum));
      }
      sum += tile[row][part];
      std::memcpy(in.sum + ((top + row) * in.sum_stride) + column, &sum, sizeof(sum));
    }
  }
}

WIDEST_VECTORS void multiply(const Product in, Initial initial) {
  for (size_t start = 0; start < in.width; start += kDenseWidth) {
    size_t top = 0;
    for (; top + kTileRows <= in.rows; top += kTileRows)
      add_tile<kTileRows>(in, initial, top, start);
    for (; top < in.rows; ++top) add_tile<1>(in, initial, top, start);
  }
}

}  // namespace

void add_product(const Product& in) { multiply(in, {in.sum, in.sum_stride}); }

void write_product(const Product& in, const float* first_row) { multiply(in, {first_row, 0}); }

// In strips, because the rows of a wide matrix would evict each other from the cache.
void transpose(const float* matrix, size_t height, size_t width, float* result) {
  constexpr size_t kStripRows = 8;
  for (size_t top = 0; top < height; top += kStripRows) {
    for (size_t column = 0; column < width; ++column) {
      for (size_t row = top; row < std::min(top + kStripRows, height); ++row) {
        result[(column * height) + row] = matrix[(row * width) + column];
      }
    }
  }
}

}  // namespace torchbeast
