#include "kernels/sparse_conv.h"

#include <algorithm>
#include <cstring>
#include <limits>
#include <stdexcept>

#include "kernels/instruction_sets.h"
#include "kernels/products.h"

namespace torchbeast {
namespace {

size_t canvas_width(const ConvOptions& options) {
  return (options.width + options.side - 1) * options.filters;
}

size_t canvas_size(const ConvOptions& options) {
  return (options.height + options.side - 1) * canvas_width(options);
}

size_t count_weights(const ConvOptions& options) {
  return options.filters * options.channels * options.side * options.side;
}

// target += factor * source, for a `count` that is a multiple of kLanes.
template <typename Lanes>
[[gnu::always_inline]] inline void add_scaled(const float* source, float factor, size_t count,
                                              float* target) {
  using Vector = typename Lanes::Vector;
  for (size_t at = 0; at < count; at += Lanes::kCount) {
    Vector term{};
    Vector sum{};
    std::memcpy(&term, source + at, sizeof(term));
    std::memcpy(&sum, target + at, sizeof(sum));
    sum += term * factor;
    std::memcpy(target + at, &sum, sizeof(sum));
  }
}

}  // namespace

// The work on one image after another.
struct SparseConv::Pass {
  struct Input {
    uint32_t index;
    float value;
  };

  explicit Pass(const SparseConv& layer)
      : conv(layer), inputs(options.inputs()), canvas(canvas_size(options)) {}

  // Skips zeros eight at a time. Within the rest, a branch for each would be mispredicted.
  template <typename T>
  void find_inputs(const T* image, bool are_bools = false) {
    constexpr size_t kRun = 8;
    const std::array<T, kRun> zeros{};
    const size_t size = inputs.size();
    size_t count = 0;
    const auto note = [&, found = inputs.data()](size_t at) {
      found[count].index = static_cast<uint32_t>(at);
      count += image[at] != 0;
    };
    size_t start = 0;
    for (; start + kRun <= size; start += kRun) {
      // NOLINTNEXTLINE(bugprone-suspicious-memory-comparison): `note` drops a negative zero.
      if (std::memcmp(image + start, zeros.data(), sizeof(zeros)) == 0) continue;
      for (size_t at = 0; at < kRun; ++at) note(start + at);
    }
    for (; start < size; ++start) note(start);
    const float scale = 1 / options.divisor;
    for (size_t at = 0; at < count; ++at) {
      inputs[at].value = are_bools ? scale : static_cast<float>(image[inputs[at].index]) * scale;
    }
    num_inputs = count;
  }

  void read(const Observations& image) {
    if (image.element == Element::kFloat) {
      find_inputs(static_cast<const float*>(image.data));
    } else {
      find_inputs(static_cast<const uint8_t*>(image.data), image.element == Element::kBool);
    }
  }

  float* row_of_maps(size_t row) {
    const size_t margin = options.side - 1 - options.padding;
    return &canvas[((row + margin) * stride) + (margin * options.filters)];
  }

  // Adds each input's kernel to the canvas or, going back, the canvas under it to its kernel.
  template <typename Lanes, bool IsBack>
  [[gnu::always_inline]] void add_each(size_t side, size_t filters, const float* from, float* to) {
    const size_t kernel_width = side * filters;
    const size_t canvas_stride = stride;
    for (size_t at = 0; at < num_inputs; ++at) {
      const auto [index, value] = inputs[at];
      const Place place = conv.places_[index];
      for (size_t row = 0; row < side; ++row) {
        const size_t in_kernels = place.in_kernels + (row * kernel_width);
        const size_t on_canvas = place.on_canvas + (row * canvas_stride);
        add_scaled<Lanes>(from + (IsBack ? on_canvas : in_kernels), value, kernel_width,
                          to + (IsBack ? in_kernels : on_canvas));
      }
    }
  }

  template <typename Lanes, bool IsBack>
  [[gnu::always_inline]] void add_all(const float* from, float* to) {
    // The smallest usual kernel would spend half its time on loops that were not unrolled.
    if (options.side == 3 && options.filters == kLanes) {
      add_each<Lanes, IsBack>(3, kLanes, from, to);
    } else {
      add_each<Lanes, IsBack>(options.side, options.filters, from, to);
    }
  }

  // Writes the maps as they are before the activation.
  void convolve(float* maps) {
    std::fill(canvas.begin(), canvas.end(), 0.0F);
    vectorized([this, maps, width = conv.biases_.size()](auto lanes) {
      this->add_all<decltype(lanes), false>(conv.kernels_.data(), canvas.data());
      for (size_t row = 0; row < options.map_height(); ++row) {
        const float* sums = row_of_maps(row);
        for (size_t at = 0; at < width; ++at)
          maps[(row * width) + at] = sums[at] + conv.biases_[at];
      }
    });
  }

  // From the `gradient` of what `convolve` wrote.
  void add_gradients(const float* gradient, float* of_kernels, float* of_biases) {
    std::fill(canvas.begin(), canvas.end(), 0.0F);
    vectorized([=, width = conv.biases_.size()](auto lanes) {
      using Lanes = decltype(lanes);
      for (size_t row = 0; row < options.map_height(); ++row) {
        std::copy_n(gradient + (row * width), width, row_of_maps(row));
        add_scaled<Lanes>(gradient + (row * width), 1, width, of_biases);
      }
      this->add_all<Lanes, true>(canvas.data(), of_kernels);
    });
  }

  const SparseConv& conv;
  const ConvOptions options = conv.options_;
  const size_t stride = canvas_width(options);
  std::vector<Input> inputs;  // Those that are not zero come first.
  size_t num_inputs = 0;
  AlignedFloats canvas;  // The maps that a padding of `side` - 1 would give.
};

SparseConv::SparseConv(const ConvOptions& options, const float* weight, const float* bias)
    : options_(options) {
  const auto [filters, channels, side, padding, height, width, channels_last, divisor, activation] =
      options;
  const size_t largest = std::max({canvas_size(options), options.inputs(), count_weights(options)});
  if (filters == 0 || filters % kLanes != 0 || options.inputs() == 0 || padding >= side ||
      std::min(height, width) + (2 * padding) < side || activation == Activation::kTanh ||
      largest > std::numeric_limits<uint32_t>::max()) {
    throw std::invalid_argument("the convolution does not fit the kernel");
  }
  kernels_.resize(count_weights(options));
  for (size_t at = 0; at < kernels_.size(); ++at) kernels_[in_kernels(at)] = weight[at];
  for (size_t x = 0; x < options.map_width(); ++x) {
    biases_.insert(biases_.end(), bias, bias + filters);
  }
  places_.resize(options.inputs());
  for (size_t pixel = 0; pixel < height * width; ++pixel) {
    const size_t corner = (pixel / width * canvas_width(options)) + (pixel % width * filters);
    for (size_t channel = 0; channel < channels; ++channel) {
      places_[channels_last ? (pixel * channels) + channel : (channel * height * width) + pixel] = {
          static_cast<uint32_t>(channel * side * side * filters), static_cast<uint32_t>(corner)};
    }
  }
}

size_t SparseConv::in_kernels(size_t weight_index) const {
  const size_t taps = options_.side * options_.side;
  const size_t filter = weight_index / taps / options_.channels;
  const size_t channel = weight_index / taps % options_.channels;
  return (((channel * taps) + (taps - 1 - (weight_index % taps))) * options_.filters) + filter;
}

void SparseConv::apply(const Observations& images, float* maps) const {
  Pass pass(*this);
  for (size_t row = 0; row < images.rows; ++row, maps += options_.outputs()) {
    pass.read(images.part(row, 1));
    pass.convolve(maps);
    activate(options_.activation, maps, 1, options_.outputs());
  }
}

void SparseConv::gradients(const Observations& images, const GradientOf& gradient_of,
                           float* of_weight, float* of_bias) const {
  Pass pass(*this);
  AlignedFloats maps(options_.outputs());
  std::fill_n(of_weight, kernels_.size(), 0.0F);
  std::fill_n(of_bias, options_.filters, 0.0F);
  for (size_t top = 0; top < images.rows; top += kBlock) {
    // Summing by blocks also keeps rounding errors from piling up.
    AlignedFloats of_kernels(kernels_.size());
    AlignedFloats of_biases(biases_.size());
    const size_t count = std::min(kBlock, images.rows - top);
    const float* gradient = gradient_of(top, count);
    for (size_t row = 0; row < count; ++row) {
      const float* own = gradient + (row * maps.size());
      pass.read(images.part(top + row, 1));
      if (options_.activation != Activation::kNone) {
        pass.convolve(maps.data());
        undo_relu(options_.activation == Activation::kNormalizedRelu, maps.data(), own,
                  maps.size());
        own = maps.data();
      }
      pass.add_gradients(own, of_kernels.data(), of_biases.data());
    }
    for (size_t at = 0; at < of_kernels.size(); ++at) of_weight[at] += of_kernels[in_kernels(at)];
    for (size_t at = 0; at < of_biases.size(); ++at)
      of_bias[at % options_.filters] += of_biases[at];
  }
}

}  // namespace torchbeast
