// A tree of small dense layers. A block of rows passes through all of them while it is in the
// cache.
#pragma once

#include <cstddef>
#include <optional>
#include <vector>

#include "kernels/activations.h"
#include "kernels/vectors.h"

namespace torchbeast {

// One pointer for each kind of parameter, or of its gradient. Those that a layer lacks are null.
template <typename Float>
struct DenseParameters {
  Float* weight = nullptr;  // [outputs, inputs]. With none, a layer takes the input as it is.
  Float* bias = nullptr;    // [outputs], as are the layer norm's two.
  Float* gain = nullptr;
  Float* shift = nullptr;
};

// A product, an optional layer norm, and an activation.
struct DenseLayer {
  size_t source = 0;  // 0 is the network's input, and n the result of its nth layer.
  size_t inputs = 0;
  size_t outputs = 0;
  DenseParameters<const float> parameters;
  std::optional<float> epsilon;  // Of its layer norm, if it has one.
  Activation activation = Activation::kNone;
};

// Its results are those of the layers that no other takes, in order. Any threads may share one.
class DenseNetwork {
 public:
  // Copies the parameters. Throws std::invalid_argument unless each layer fits its source.
  DenseNetwork(size_t inputs, const std::vector<DenseLayer>& layers);

  size_t inputs() const { return nodes_.front().width; }
  const std::vector<size_t>& result_widths() const { return result_widths_; }
  // The floats that `apply` must keep of so many rows for `gradients`.
  size_t kept_size(size_t rows) const;

  // Maps `input` [rows, inputs] to `results`. Unless it `keeps`, `kept` needs only kept_size(1).
  void apply(const float* input, size_t rows, const std::vector<float*>& results, float* kept,
             bool keeps) const;

  // From those of the results. `of_input` may be null.
  void gradients(const float* input, size_t rows, const float* kept,
                 const std::vector<const float*>& of_results, float* of_input,
                 const std::vector<DenseParameters<float>>& of_layers) const;

 private:
  // The input, or a layer.
  struct Node {
    size_t source = 0;
    size_t width = 0;
    size_t stride = 0;  // Zeros fill each row up to here.
    size_t start = 0;   // Of its rows, within a block of `kept`.
    std::optional<size_t> result;
    bool is_head = false;  // Too narrow for a product's tiles, so it takes dot products.
    std::optional<float> epsilon;
    Activation activation = Activation::kNone;
    AlignedFloats by_output;  // [width, the source's stride]
    AlignedFloats by_input;   // [the source's width, stride]
    AlignedFloats bias, is_used, gain, shift;

    LayerNorm norm() const {
      return {width, stride, is_used.data(), gain.data(), shift.data(), epsilon.value_or(0)};
    }
  };
  struct Rows;
  struct Sums;

  void add_layer(const DenseLayer& layer, bool is_result);
  Rows source_of(const Node& node, const float* input, const float* block) const;
  void forward(const Node& node, Rows source, size_t count, float* block) const;
  void backward(const Node& node, Rows source, size_t count, const float* block, Sums& own,
                Sums* of_source) const;
  void write(const Node& node, const Sums& sums, const DenseParameters<float>& out) const;

  std::vector<Node> nodes_;
  std::vector<size_t> result_widths_;
  size_t block_size_ = 0;
};

}  // namespace torchbeast
