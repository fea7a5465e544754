#include "kernels/stock_policy.h"

#include <algorithm>
#include <chrono>
#include <stdexcept>
#include <utility>

#include "kernels/dense.h"
#include "kernels/kernels.h"

namespace torchbeast {
namespace {

// In [0, 1), which std::uniform_real_distribution<float> can round out of.
float uniform(std::mt19937_64& random) { return static_cast<float>(random() >> 40U) * 0x1p-24F; }

float* with_room(AlignedFloats& values, size_t count) {
  values.resize(std::max(values.size(), count));
  return values.data();
}

}  // namespace

void StockPolicy::load(StockNetwork network, int64_t version) {
  std::vector<Weights>& layers = network.layers;
  bool fits = layers.size() >= 2;
  for (size_t at = 0; fits && at < layers.size(); ++at) {
    const Weights& layer = layers[at];
    fits = layer.outputs() > 0 && layer.weight.size() % layer.outputs() == 0 &&
           (at == 0 ||
            (layer.inputs() == layers[at - 1].outputs() && layer.inputs() % kDenseWidth == 0));
  }
  if (!fits || (network.conv && network.conv->options().outputs() != layers.front().inputs())) {
    throw std::invalid_argument("the layers do not fit each other, or the kernel");
  }
  std::for_each(layers.begin(), layers.end() - 1, [](Weights& layer) {
    layer.weight = packed(layer.weight.data(), layer.outputs(), layer.inputs());
  });
  const std::scoped_lock lock(mutex_);
  std::swap(network_, network);
  version_ = version;
}

int64_t StockPolicy::act(const Observations& observations, int64_t* action, float* log_prob) {
  const std::scoped_lock lock(mutex_);
  if (!takes(observations)) {
    throw std::invalid_argument("the observations do not fit the first layer");
  }
  const auto start = std::chrono::steady_clock::now();
  for (size_t top = 0; top < observations.rows; top += kBlock) {
    const size_t count = std::min(kBlock, observations.rows - top);
    uniform_.resize(count);
    std::generate(uniform_.begin(), uniform_.end(), [&] { return uniform(random_); });
    draw_choices(logits_of(observations.part(top, count)), uniform_.data(), count,
                 network_.layers.back().outputs(), action + top, log_prob + top);
  }
  const std::chrono::duration<double> spent = std::chrono::steady_clock::now() - start;
  seconds_in_act_ = seconds_in_act_ + spent.count();
  return version_;
}

bool StockPolicy::takes(const Observations& observations) const {
  if (network_.conv) return network_.conv->options().inputs() == observations.size;
  return !network_.layers.empty() && !observations.are_bytes &&
         network_.layers.front().inputs() == observations.size;
}

const float* StockPolicy::logits_of(const Observations& observations) {
  const size_t rows = observations.rows;
  const auto* input = static_cast<const float*>(observations.data);
  if (const auto& conv = network_.conv) {
    conv->apply(observations, with_room(hidden_, rows * conv->options().outputs()));
    input = hidden_.data();
  }
  for (const Weights& layer : network_.layers) {
    const Dense dense{rows, layer.inputs(), layer.outputs(), input, layer.weight.data()};
    float* result = with_room(next_, rows * layer.outputs());
    if (&layer == &network_.layers.back()) {
      narrow_dense(dense, layer.bias.data(), result);
    } else {
      packed_dense(dense, layer.bias.data(), network_.activation, result);
    }
    hidden_.swap(next_);
    input = result;
  }
  return input;
}

}  // namespace torchbeast
