// A convolution of stride 1 whose time goes with the number of its inputs that are not zero.
// Each of those adds a whole kernel to a canvas, from which the maps are then cut.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <vector>

#include "kernels/activations.h"
#include "kernels/vectors.h"

namespace torchbeast {

// A bool's every byte but 0 is 1.
enum class Element : uint8_t { kFloat, kDouble, kInteger, kByte, kBool };

// [rows, size]
struct Observations {
  const void* data = nullptr;
  size_t rows = 0;
  size_t size = 0;
  Element element = Element::kFloat;
  size_t element_bytes = sizeof(float);

  Observations part(size_t top, size_t count) const {
    const char* start = static_cast<const char*>(data) + (top * size * element_bytes);
    return {start, count, size, element, element_bytes};
  }
};

struct ConvOptions {
  size_t filters = 0;  // A multiple of kLanes.
  size_t channels = 0;
  size_t side = 0;     // Of the kernel.
  size_t padding = 0;  // Less than `side`.
  size_t height = 0;   // Of an image.
  size_t width = 0;
  bool channels_last = false;
  float divisor = 1;                          // Of each input.
  Activation activation = Activation::kNone;  // Of all maps as one row. Not kTanh.

  size_t inputs() const { return height * width * channels; }
  size_t map_height() const { return height + (2 * padding) + 1 - side; }
  size_t map_width() const { return width + (2 * padding) + 1 - side; }
  size_t outputs() const { return map_height() * map_width() * filters; }
};

// Any number of threads may use one.
class SparseConv {
 public:
  // Copies `weight` [filters, channels, side, side] and `bias` [filters]. Throws
  // std::invalid_argument for options that it cannot take.
  SparseConv(const ConvOptions& options, const float* weight, const float* bias);

  const ConvOptions& options() const { return options_; }
  bool takes(const Observations& images) const {
    return images.size == options_.inputs() && images.element_bytes <= sizeof(float);
  }

  // `maps` is [rows, map_height, map_width, filters].
  void apply(const Observations& images, float* maps) const;

  // Returns the gradient of the maps of `count` images from `top` on, at most kBlock of them.
  using GradientOf = std::function<const float*(size_t top, size_t count)>;
  void gradients(const Observations& images, const GradientOf& gradient_of, float* of_weight,
                 float* of_bias) const;

 private:
  struct Pass;

  // Where the kernel of one input starts.
  struct Place {
    uint32_t in_kernels;
    uint32_t on_canvas;
  };

  size_t in_kernels(size_t weight_index) const;

  ConvOptions options_;
  AlignedFloats kernels_;  // [channels, side, side, filters], turned by half a circle.
  AlignedFloats biases_;   // [map_width, filters]
  std::vector<Place> places_;
};

}  // namespace torchbeast
