// Matrix products, in tiles that fill the registers of AVX2 or AVX-512.
#pragma once

#include <cstddef>

namespace torchbeast {

// The width of the widest tile.
constexpr size_t kDenseWidth = 64;
// With this many rows and this much depth, a product's `right` stays in the first cache.
constexpr size_t kBlock = 64;

constexpr size_t rounded_up(size_t count, size_t unit) { return (count + unit - 1) / unit * unit; }

// The least width that products take.
constexpr size_t tiled_width(size_t width) { return rounded_up(width, kDenseWidth); }

// sum [rows, width] += left [rows, depth] * right [depth, width], for a `width` that is a multiple
// of kDenseWidth.
struct Product {
  size_t rows, depth, width;
  const float* left;
  size_t row_stride, depth_stride;
  const float* right;
  float* sum;
  size_t sum_stride = width;
};

void add_product(const Product& in);

// As if each row of the sum had been `first_row` [width] before, or zero if that is null.
void write_product(const Product& in, const float* first_row = nullptr);

// As `write_product`, for any depth.
void write_deep_product(const Product& in, const float* first_row);

// Each row of `matrix` and of `result` starts so many floats after the one before.
void transpose(const float* matrix, size_t height, size_t width, size_t stride, float* result,
               size_t result_stride);

}  // namespace torchbeast
