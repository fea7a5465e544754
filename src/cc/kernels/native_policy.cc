#include "kernels/native_policy.h"

#include <algorithm>
#include <cmath>
#include <stdexcept>
#include <utility>

#include "kernels/products.h"
#include "kernels/softmax.h"

namespace torchbeast {
namespace {

constexpr float kHalfLogTwoPi = 0.91893853F;

// In [0, 1), which std::uniform_real_distribution<float> can round out of.
float uniform(std::mt19937_64& random) { return static_cast<float>(random() >> 40U) * 0x1p-24F; }

// New room has zeros.
float* with_room(AlignedFloats& values, size_t count) {
  values.resize(std::max(values.size(), count));
  return values.data();
}

size_t outputs_of(const DenseNetwork& layers) { return layers.result_widths().front(); }

size_t inputs_of(const PolicyNetwork& network) {
  if (network.torso) return network.torso->inputs();
  return network.core.empty() ? network.layers.inputs() : network.core.front().inputs();
}

bool is_whole(const PolicyNetwork& network) {
  const auto& [reader, torso, core, layers, gaussians] = network;
  if (layers.result_widths().size() != 1 || (torso && torso->result_widths().size() != 1)) {
    return false;
  }
  size_t width = inputs_of(network);
  const auto* scaling = std::get_if<Scaling>(&reader);
  if (scaling != nullptr && (scaling->mean.size() != width || scaling->scale.size() != width))
    return false;
  const auto* conv = std::get_if<SparseConv>(&reader);
  if (conv != nullptr && conv->options().outputs() != width) return false;
  if (torso) width = outputs_of(*torso);
  for (const Recurrence& layer : core) {
    const bool is_alike = layer.cell() == core[0].cell() && layer.size() == core[0].size();
    if (!is_alike || layer.inputs() != std::exchange(width, layer.size())) return false;
  }
  const size_t outputs = outputs_of(layers);
  return layers.inputs() == width && (!gaussians || (gaussians->centre.size() == outputs &&
                                                     gaussians->radius.size() == outputs &&
                                                     gaussians->log_std.size() == outputs));
}

bool reads(const PolicyNetwork& network, const Observations& seen) {
  if (const auto* conv = std::get_if<SparseConv>(&network.reader)) return conv->takes(seen);
  if (const auto* one_hot = std::get_if<OneHot>(&network.reader)) {
    return seen.element == Element::kInteger && seen.size == one_hot->offsets.size();
  }
  return seen.size == inputs_of(network);
}

bool fits(const PolicyNetwork& network, const PolicyBatch& batch, std::optional<Noise> noise) {
  const std::vector<Recurrence>& core = network.core;
  const size_t outputs = outputs_of(network.layers);
  const size_t vectors = core.empty() ? 0 : states_of(core[0].cell());
  return reads(network, batch.observations) && batch.state.size() == vectors &&
         batch.next_state.size() == vectors &&
         (core.empty() || batch.state_size == core.size() * core[0].size()) &&
         batch.action_bytes == (network.gaussians ? outputs * sizeof(float) : sizeof(int64_t)) &&
         (!noise || noise->width == outputs || (noise->width == 1 && !network.gaussians));
}

template <typename Value>
void write_scaled(const Observations& seen, const Scaling& scaling, float* result) {
  const auto* values = static_cast<const Value*>(seen.data);
  for (size_t row = 0; row < seen.rows; ++row) {
    for (size_t at = 0; at < seen.size; ++at, ++values) {
      const auto value = static_cast<double>(*values);
      const double given = seen.element == Element::kBool ? std::min(value, 1.0) : value;
      const auto scaled = static_cast<float>((given - scaling.mean[at]) * scaling.scale[at]);
      *result++ = std::clamp(scaled, -scaling.limit, scaling.limit);
    }
  }
}

void write_scaled(const Observations& seen, const Scaling& scaling, float* result) {
  if (seen.element == Element::kFloat) {
    write_scaled<float>(seen, scaling, result);
  } else if (seen.element == Element::kDouble) {
    write_scaled<double>(seen, scaling, result);
  } else if (seen.element == Element::kInteger) {
    write_scaled<int64_t>(seen, scaling, result);
  } else {
    write_scaled<uint8_t>(seen, scaling, result);
  }
}

void write_one_hot(const Observations& seen, const OneHot& one_hot, size_t width, float* result) {
  const auto* values = static_cast<const int64_t*>(seen.data);
  std::fill_n(result, seen.rows * width, 0.0F);
  for (size_t row = 0; row < seen.rows; ++row) {
    for (const int64_t offset : one_hot.offsets) {
      const size_t at = static_cast<size_t>(*values++) + static_cast<size_t>(offset);
      if (at >= width) throw std::out_of_range("a server sent an observation outside its space");
      result[(row * width) + at] = 1;
    }
  }
}

void sample_gaussians(const Gaussians& gaussians, const float* output, const float* normal,
                      size_t rows, float* action, float* log_prob) {
  for (size_t row = 0; row < rows; ++row) {
    log_prob[row] = 0;
    for (size_t at = 0; at < gaussians.centre.size(); ++at, ++output, ++normal, ++action) {
      const float mean = gaussians.centre[at] + (gaussians.radius[at] * *output);
      const float deviation = std::exp(gaussians.log_std[at]);
      *action = mean + (deviation * *normal);
      // From the action as it was rounded, which is what the learner will see.
      const float distance = (*action - mean) / deviation;
      log_prob[row] -= (0.5F * distance * distance) + gaussians.log_std[at] + kHalfLogTwoPi;
    }
  }
}

}  // namespace

void NativePolicy::load(PolicyNetwork network, int64_t version) {
  if (!is_whole(network)) throw std::invalid_argument("the parts do not fit each other");
  auto loaded = std::make_shared<const Loaded>(Loaded{std::move(network), version});
  const std::scoped_lock lock(mutex_);
  std::swap(loaded_, loaded);
  is_current_ = true;
}

int64_t NativePolicy::act(const PolicyBatch& batch, size_t rows, std::optional<Noise> noise) {
  std::unique_lock lock(mutex_);
  const std::shared_ptr<const Loaded> loaded = loaded_;
  lock.unlock();
  if (!loaded || rows > batch.observations.rows || !fits(loaded->network, batch, noise)) {
    throw std::invalid_argument("the batch does not fit the network");
  }
  const PolicyNetwork& network = loaded->network;
  const size_t width = outputs_of(network.layers);
  for (size_t top = 0; top < rows; top += kBlock) {
    const Block block{batch, top, std::min(kBlock, rows - top)};
    read(network, block);
    if (network.torso) run(*network.torso, block.count);
    for (size_t at = 0; at < network.core.size(); ++at) remember(network.core[at], at, block);
    run(network.layers, block.count);

    const Noise own = noise ? Noise{noise->values + (top * noise->width), noise->width}
                            : draw(network, block.count);
    if (network.gaussians) {
      sample_gaussians(*network.gaussians, hidden_.data(), own.values, block.count,
                       static_cast<float*>(batch.actions) + (top * width), batch.log_prob + top);
    } else {
      draw_choices(hidden_.data(), own.values, own.width, block.count, width,
                   static_cast<int64_t*>(batch.actions) + top, batch.log_prob + top);
    }
  }
  return loaded->version;
}

void NativePolicy::read(const PolicyNetwork& network, const Block& block) {
  const Observations seen = block.batch.observations.part(block.top, block.count);
  float* input = with_room(hidden_, block.count * inputs_of(network));
  if (const auto* conv = std::get_if<SparseConv>(&network.reader)) {
    conv->apply(seen, input);
  } else if (const auto* one_hot = std::get_if<OneHot>(&network.reader)) {
    write_one_hot(seen, *one_hot, inputs_of(network), input);
  } else {
    write_scaled(seen, std::get<Scaling>(network.reader), input);
  }
}

void NativePolicy::run(const DenseNetwork& layers, size_t count) {
  float* result = with_room(next_, count * outputs_of(layers));
  layers.apply(hidden_.data(), count, {result}, with_room(kept_, layers.kept_size(1)), false);
  hidden_.swap(next_);
}

void NativePolicy::remember(const Recurrence& layer, size_t position, const Block& block) {
  const auto& [batch, top, count] = block;
  const size_t size = layer.size();
  const size_t vectors = batch.state.size();
  const size_t start = (top * batch.state_size) + (position * size);
  float* state = with_room(kept_, vectors * count * size);
  for (size_t at = 0; at < vectors * count; ++at) {
    const float* row = batch.state[at / count] + start + (at % count * batch.state_size);
    std::copy_n(row, size, state + (at * size));
  }
  float* result = with_room(next_, vectors * count * size);
  layer.apply({1, count, hidden_.data(), batch.first + top}, state,
              with_room(zeros_, vectors * size), result, nullptr);
  for (size_t at = 0; at < vectors * count; ++at) {
    float* row = batch.next_state[at / count] + start + (at % count * batch.state_size);
    std::copy_n(result + (at * size), size, row);
  }
  hidden_.swap(next_);
}

Noise NativePolicy::draw(const PolicyNetwork& network, size_t count) {
  const size_t width = network.gaussians ? outputs_of(network.layers) : 1;
  float* values = with_room(noise_, count * width);
  std::normal_distribution<float> normal;
  std::generate_n(values, count * width,
                  [&] { return network.gaussians ? normal(random_) : uniform(random_); });
  return {values, width};
}

}  // namespace torchbeast
