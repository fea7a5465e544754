// A sparse convolution and a dense layer on its maps. Those are never kept: making a block of
// them again takes less time than fetching it from beyond the core's own cache.
#pragma once

#include <cstddef>

#include "kernels/sparse_conv.h"
#include "kernels/vectors.h"

namespace torchbeast {

// Any number of threads may use one.
class ConvDense {
 public:
  // Copies `weight` [outputs, the conv's outputs] and `bias` [outputs]. Throws
  // std::invalid_argument unless both sizes are multiples of kDenseWidth.
  ConvDense(SparseConv conv, size_t outputs, const float* weight, const float* bias);

  const SparseConv& conv() const { return conv_; }
  size_t inputs() const { return conv_.options().outputs(); }
  size_t outputs() const { return bias_.size(); }

  // `result` is [rows, outputs], with no activation.
  void apply(const Observations& images, float* result) const;

  // Both are from the `gradient` of that result.
  void dense_gradients(const Observations& images, const float* gradient, float* of_weight,
                       float* of_bias) const;
  void conv_gradients(const Observations& images, const float* gradient, float* of_weight,
                      float* of_bias) const;

 private:
  SparseConv conv_;
  AlignedFloats by_input_;  // [inputs, outputs]
  AlignedFloats panels_;    // [inputs / kDenseWidth, outputs, kDenseWidth]
  AlignedFloats bias_;
};

}  // namespace torchbeast
