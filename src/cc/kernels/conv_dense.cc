#include "kernels/conv_dense.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "kernels/products.h"

namespace torchbeast {
namespace {

// Copies kDenseWidth columns. Left a whole row apart, they would evict each other from the cache.
void copy_panel(const float* columns, size_t height, size_t stride, float* panel) {
  for (size_t row = 0; row < height; ++row) {
    std::copy_n(columns + (row * stride), kDenseWidth, panel + (row * kDenseWidth));
  }
}

}  // namespace

ConvDense::ConvDense(SparseConv conv, size_t outputs, const float* weight, const float* bias)
    : conv_(std::move(conv)),
      by_input_(inputs() * outputs),
      panels_(by_input_.size()),
      bias_(bias, bias + outputs) {
  if (outputs % kDenseWidth != 0 || inputs() % kDenseWidth != 0) {
    throw std::invalid_argument("the dense layer does not fit the kernel");
  }
  transpose(weight, outputs, inputs(), inputs(), by_input_.data(), outputs);
  for (size_t start = 0; start < inputs(); start += kDenseWidth) {
    copy_panel(weight + start, outputs, inputs(), &panels_[start * outputs]);
  }
}

void ConvDense::apply(const Observations& images, float* result) const {
  AlignedFloats maps(kBlock * inputs());
  for (size_t top = 0; top < images.rows; top += kBlock) {
    const size_t count = std::min(kBlock, images.rows - top);
    conv_.apply(images.part(top, count), maps.data());
    write_deep_product({count, inputs(), outputs(), maps.data(), inputs(), 1, by_input_.data(),
                        result + (top * outputs())},
                       bias_.data());
  }
}

void ConvDense::dense_gradients(const Observations& images, const float* gradient, float* of_weight,
                                float* of_bias) const {
  AlignedFloats maps(kBlock * inputs());
  AlignedFloats panel(kBlock * kDenseWidth);
  std::fill_n(of_weight, outputs() * inputs(), 0.0F);
  std::fill_n(of_bias, outputs(), 0.0F);
  for (size_t top = 0; top < images.rows; top += kBlock) {
    const size_t count = std::min(kBlock, images.rows - top);
    const float* own = gradient + (top * outputs());
    for (size_t start = 0; start < count * outputs(); start += outputs()) {
      for (size_t at = 0; at < outputs(); ++at) of_bias[at] += own[start + at];
    }
    conv_.apply(images.part(top, count), maps.data());
    for (size_t start = 0; start < inputs(); start += kDenseWidth) {
      copy_panel(&maps[start], count, inputs(), panel.data());
      add_product({outputs(), count, kDenseWidth, own, 1, outputs(), panel.data(),
                   of_weight + start, inputs()});
    }
  }
}

void ConvDense::conv_gradients(const Observations& images, const float* gradient, float* of_weight,
                               float* of_bias) const {
  AlignedFloats of_maps(kBlock * inputs());
  const auto gradient_of_block = [&](size_t top, size_t count) {
    for (size_t start = 0; start < inputs(); start += kDenseWidth) {
      write_product({count, outputs(), kDenseWidth, gradient + (top * outputs()), outputs(), 1,
                     &panels_[start * outputs()], &of_maps[start], inputs()});
    }
    return of_maps.data();
  };
  conv_.gradients(images, gradient_of_block, of_weight, of_bias);
}

}  // namespace torchbeast
