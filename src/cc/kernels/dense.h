// A small dense layer and its activation, in one pass over rows that stay in the cache.
#pragma once

#include <cstddef>

#include "kernels/activations.h"
#include "kernels/products.h"
#include "kernels/vectors.h"

namespace torchbeast {

// Its outputs must be a multiple of kDenseWidth, and so must inputs that need a gradient.
struct Dense {
  size_t rows = 0;
  size_t inputs = 0;
  size_t outputs = 0;
  const float* input = nullptr;   // [rows, inputs]
  const float* weight = nullptr;  // [outputs, inputs]
};

// `result` is [rows, outputs].
void dense_tanh(const Dense& layer, const float* bias, float* result);

// `weight` [outputs, inputs] in the order that packed_dense reads it.
AlignedFloats packed(const float* weight, size_t outputs, size_t inputs);

// For a layer whose weight is packed.
void packed_dense(const Dense& layer, const float* bias, Activation activation, float* result);

// With no tanh, for a head: any number of outputs, but inputs in multiples of kDenseWidth.
void narrow_dense(const Dense& layer, const float* bias, float* result);

struct DenseGradients {
  float* input = nullptr;  // May stay null.
  float* weight = nullptr;
  float* bias = nullptr;
};

// From the `result` of dense_tanh and the `gradient` of that.
void dense_tanh_gradients(const Dense& layer, const float* result, const float* gradient,
                          const DenseGradients& out);

// From the `gradient` of narrow_dense's result. `out.input` may not be null.
void narrow_dense_gradients(const Dense& layer, const float* gradient, const DenseGradients& out);

}  // namespace torchbeast
