#include "kernels/mlp_policy.h"

#include <algorithm>
#include <chrono>
#include <stdexcept>
#include <utility>

#include "kernels/dense.h"
#include "kernels/kernels.h"

namespace torchbeast {
namespace {

// So that a layer's results are still in the cache for the next.
constexpr size_t kRowsAtOnce = 256;

// In [0, 1), which std::uniform_real_distribution<float> can round out of.
float uniform(std::mt19937_64& random) { return static_cast<float>(random() >> 40U) * 0x1p-24F; }

}  // namespace

void MlpPolicy::load(std::vector<Weights> layers, int64_t version) {
  bool fits = layers.size() >= 2;
  for (size_t at = 0; fits && at < layers.size(); ++at) {
    const Weights& layer = layers[at];
    fits = layer.outputs() > 0 && layer.weight.size() % layer.outputs() == 0 &&
           (at == 0 ||
            (layer.inputs() == layers[at - 1].outputs() && layer.inputs() % kDenseWidth == 0));
  }
  if (!fits) throw std::invalid_argument("the layers do not fit each other, or the kernel");
  const std::scoped_lock lock(mutex_);
  layers_.swap(layers);
  version_ = version;
}

int64_t MlpPolicy::act(const float* observation, size_t rows, size_t inputs, int64_t* action,
                       float* log_prob) {
  const std::scoped_lock lock(mutex_);
  if (layers_.empty() || layers_.front().inputs() != inputs) {
    throw std::invalid_argument("the observations do not fit the first layer");
  }
  const auto start = std::chrono::steady_clock::now();
  for (size_t top = 0; top < rows; top += kRowsAtOnce) {
    const size_t count = std::min(kRowsAtOnce, rows - top);
    const float* input = observation + (top * inputs);
    for (const Weights& layer : layers_) {
      next_.resize(std::max(next_.size(), count * layer.outputs()));
      const auto apply = &layer == &layers_.back() ? narrow_dense : dense_tanh;
      apply({count, layer.inputs(), layer.outputs(), input, layer.weight.data()}, layer.bias.data(),
            next_.data());
      hidden_.swap(next_);
      input = hidden_.data();
    }
    uniform_.resize(count);
    std::generate(uniform_.begin(), uniform_.end(), [&] { return uniform(random_); });
    draw_choices(input, uniform_.data(), count, layers_.back().outputs(), action + top,
                 log_prob + top);
  }
  const std::chrono::duration<double> spent = std::chrono::steady_clock::now() - start;
  seconds_in_act_ = seconds_in_act_ + spent.count();
  return version_;
}

}  // namespace torchbeast
