#include "kernels/dense.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>

#include "kernels/instruction_sets.h"
#include "kernels/products.h"

namespace torchbeast {
namespace {

constexpr size_t kWidestHead = 12;

void copy_rows(const float* from, size_t from_stride, size_t rows, size_t width, float* to,
               size_t to_stride) {
  if (from_stride == width && to_stride == width) {
    std::copy_n(from, rows * width, to);
    return;
  }
  for (size_t row = 0; row < rows; ++row) {
    std::copy_n(from + (row * from_stride), width, to + (row * to_stride));
    std::fill_n(to + (row * to_stride) + width, to_stride - width, 0.0F);
  }
}

// `values` [width], or else `fallback`, and then zeros.
AlignedFloats padded(const float* values, float fallback, size_t width, size_t stride) {
  AlignedFloats result(stride);
  for (size_t at = 0; at < width; ++at) result[at] = values == nullptr ? fallback : values[at];
  return result;
}

// `input` is [rows, depth] and `weight` [outputs, depth], for a `depth` that fills vectors.
void write_dots(const float* input, const float* weight, const float* bias, size_t rows,
                size_t depth, size_t outputs, float* result) {
  vectorized([=](auto lanes) {
    using Lanes = decltype(lanes);
    using Vector = typename Lanes::Vector;
    for (size_t row = 0; row < rows; ++row) {
      for (size_t output = 0; output < outputs; ++output) {
        Vector sum{};
        for (size_t at = 0; at < depth; at += Lanes::kCount) {
          Vector left{};
          Vector right{};
          std::memcpy(&left, input + (row * depth) + at, sizeof(left));
          std::memcpy(&right, weight + (output * depth) + at, sizeof(right));
          sum += left * right;
        }
        result[(row * outputs) + output] = bias[output] + sum_of(sum);
      }
    }
  });
}

void add_rows(const float* values, size_t rows, size_t width, float* total) {
  vectorized([=](auto /*lanes*/) {
    for (const float* row = values; row < values + (rows * width); row += width) {
      for (size_t at = 0; at < width; ++at) total[at] += row[at];
    }
  });
}

}  // namespace

struct DenseNetwork::Rows {
  const float* values;
  size_t stride;
};

// One node's gradients: by its rows in the block at hand, and by its parameters so far.
struct DenseNetwork::Sums {
  AlignedFloats rows, weight, bias, gain, shift;
  bool has_rows = false;
};

DenseNetwork::DenseNetwork(size_t inputs, const std::vector<DenseLayer>& layers) : nodes_(1) {
  nodes_.front().width = inputs;
  nodes_.front().stride = tiled_width(inputs);
  for (const DenseLayer& layer : layers) {
    const bool is_first = &layer == layers.data();
    const bool has_weight = layer.parameters.weight != nullptr;
    if (layer.source >= nodes_.size() || layer.inputs != nodes_[layer.source].width ||
        layer.inputs == 0 || layer.outputs == 0 ||
        layer.activation == Activation::kNormalizedRelu ||
        (!has_weight && (!is_first || layer.outputs != inputs)) ||
        (!is_first && layer.source == 0 && nodes_[1].by_output.empty())) {
      throw std::invalid_argument("the layers do not fit each other, or the kernel");
    }
    const auto takes_it = [&](const DenseLayer& other) { return other.source == nodes_.size(); };
    add_layer(layer, std::none_of(layers.begin(), layers.end(), takes_it));
  }
}

void DenseNetwork::add_layer(const DenseLayer& layer, bool is_result) {
  const auto [weight, bias, gain, shift] = layer.parameters;
  Node node;
  node.source = layer.source;
  node.width = layer.outputs;
  node.is_head = is_result && layer.source > 0 && !layer.epsilon && node.width <= kWidestHead;
  node.stride = node.is_head ? node.width : tiled_width(node.width);
  node.epsilon = layer.epsilon;
  node.activation = layer.activation;
  node.bias = padded(bias, 0, node.width, node.stride);
  node.start = block_size_;
  block_size_ += kBlock * node.stride;
  if (weight != nullptr) {
    const size_t depth = nodes_[layer.source].stride;
    node.by_output.resize(node.width * depth);
    copy_rows(weight, layer.inputs, node.width, layer.inputs, node.by_output.data(), depth);
  }
  if (weight != nullptr && !node.is_head) {
    node.by_input.resize(layer.inputs * node.stride);
    transpose(weight, node.width, layer.inputs, layer.inputs, node.by_input.data(), node.stride);
  }
  if (layer.epsilon) {
    node.is_used = padded(nullptr, 1, node.width, node.stride);
    node.gain = padded(gain, 1, node.width, node.stride);
    node.shift = padded(shift, 0, node.width, node.stride);
    block_size_ += kBlock * (node.stride + 1);
  }
  if (is_result) {
    node.result = result_widths_.size();
    result_widths_.push_back(node.width);
  }
  nodes_.push_back(std::move(node));
}

size_t DenseNetwork::kept_size(size_t rows) const {
  return rounded_up(rows, kBlock) / kBlock * block_size_;
}

DenseNetwork::Rows DenseNetwork::source_of(const Node& node, const float* input,
                                           const float* block) const {
  const Node& source = nodes_[node.source];
  return node.source == 0 ? Rows{input, source.width} : Rows{block + source.start, source.stride};
}

void DenseNetwork::apply(const float* input, size_t rows, const std::vector<float*>& results,
                         float* kept, bool keeps) const {
  for (size_t top = 0; top < rows; top += kBlock) {
    const size_t count = std::min(kBlock, rows - top);
    float* block = kept + (keeps ? kept_size(top) : 0);
    for (auto node = nodes_.begin() + 1; node != nodes_.end(); ++node) {
      forward(*node, source_of(*node, input + (top * inputs()), block), count, block);
      if (const std::optional<size_t> result = node->result) {
        float* target = results[*result] + (top * node->width);
        copy_rows(block + node->start, node->stride, count, node->width, target, node->width);
      }
    }
  }
}

void DenseNetwork::forward(const Node& node, Rows source, size_t count, float* block) const {
  float* own = block + node.start;
  if (node.by_output.empty()) {
    copy_rows(source.values, source.stride, count, node.width, own, node.stride);
  } else if (node.is_head) {
    write_dots(source.values, node.by_output.data(), node.bias.data(), count, source.stride,
               node.width, own);
  } else {
    write_deep_product({count, nodes_[node.source].width, node.stride, source.values, source.stride,
                        1, node.by_input.data(), own},
                       node.bias.data());
  }
  if (node.epsilon) node.norm().apply(own, count, own + (kBlock * node.stride));
  activate(node.activation, own, count, node.stride);
}

void DenseNetwork::gradients(const float* input, size_t rows, const float* kept,
                             const std::vector<const float*>& of_results, float* of_input,
                             const std::vector<DenseParameters<float>>& of_layers) const {
  std::vector<Sums> sums(nodes_.size());
  for (size_t at = of_input == nullptr ? 1 : 0; at < nodes_.size(); ++at) {
    const Node& node = nodes_[at];
    sums[at].rows.resize(kBlock * node.stride);
    sums[at].weight.resize((node.is_head ? node.by_output : node.by_input).size());
    sums[at].bias = sums[at].gain = sums[at].shift = AlignedFloats(node.stride);
  }
  for (size_t top = 0; top < rows; top += kBlock) {
    const size_t count = std::min(kBlock, rows - top);
    const float* block = kept + kept_size(top);
    for (Sums& own : sums) own.has_rows = false;
    for (size_t at = nodes_.size() - 1; at > 0; --at) {
      const Node& node = nodes_[at];
      if (const std::optional<size_t> result = node.result) {
        const float* given = of_results[*result] + (top * node.width);
        copy_rows(given, node.width, count, node.width, sums[at].rows.data(), node.stride);
      }
      Sums* of_source = node.source > 0 || of_input != nullptr ? &sums[node.source] : nullptr;
      backward(node, source_of(node, input + (top * inputs()), block), count, block, sums[at],
               of_source);
    }
    if (of_input == nullptr) continue;
    copy_rows(sums.front().rows.data(), nodes_.front().stride, count, inputs(),
              of_input + (top * inputs()), inputs());
  }
  for (size_t at = 1; at < nodes_.size(); ++at) write(nodes_[at], sums[at], of_layers[at - 1]);
}

void DenseNetwork::backward(const Node& node, Rows source, size_t count, const float* block,
                            Sums& own, Sums* of_source) const {
  const Node& before = nodes_[node.source];
  const float* result = block + node.start;
  float* gradient = own.rows.data();
  undo_activation(node.activation, result, gradient, count * node.stride);
  if (node.epsilon) {
    const float* kept = result + (kBlock * node.stride);
    node.norm().undo(kept, count, gradient, own.gain.data(), own.shift.data());
  }
  if (node.by_output.empty()) {
    if (of_source != nullptr) of_source->rows.swap(own.rows);
    return;
  }
  add_rows(gradient, count, node.stride, own.bias.data());
  float* total = own.weight.data();
  if (node.is_head) {
    add_product({node.width, count, before.stride, gradient, 1, node.stride, source.values, total});
  } else {
    add_product(
        {before.width, count, node.stride, source.values, 1, source.stride, gradient, total});
  }
  if (of_source == nullptr) return;
  const Product back{count,       node.width, before.stride,         gradient,
                     node.stride, 1,          node.by_output.data(), of_source->rows.data()};
  if (of_source->has_rows) {
    add_product(back);
  } else {
    write_product(back);
  }
  of_source->has_rows = true;
}

void DenseNetwork::write(const Node& node, const Sums& sums,
                         const DenseParameters<float>& out) const {
  const Node& before = nodes_[node.source];
  if (node.is_head) {
    copy_rows(sums.weight.data(), before.stride, node.width, before.width, out.weight,
              before.width);
  } else if (out.weight != nullptr) {
    transpose(sums.weight.data(), before.width, node.width, node.stride, out.weight, before.width);
  }
  if (out.bias != nullptr) std::copy_n(sums.bias.data(), node.width, out.bias);
  if (out.gain != nullptr) std::copy_n(sums.gain.data(), node.width, out.gain);
  if (out.shift != nullptr) std::copy_n(sums.shift.data(), node.width, out.shift);
}

}  // namespace torchbeast
