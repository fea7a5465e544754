#include "kernels/native_policy.h"

#include <algorithm>
#include <chrono>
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

float* with_room(AlignedFloats& values, size_t count) {
  values.resize(std::max(values.size(), count));
  return values.data();
}

template <typename Value>
void write_scaled(const Observations& observations, const Scaling& scaling, float* result) {
  const auto* values = static_cast<const Value*>(observations.data);
  for (size_t row = 0; row < observations.rows; ++row) {
    for (size_t at = 0; at < observations.size; ++at, ++values) {
      const auto value = static_cast<double>(*values);
      const double given = observations.are_bools ? std::min(value, 1.0) : value;
      const auto scaled = static_cast<float>((given - scaling.mean[at]) * scaling.scale[at]);
      *result++ = std::clamp(scaled, -scaling.limit, scaling.limit);
    }
  }
}

bool is_whole(const PolicyNetwork& network) {
  const auto& [scaling, conv, layers, gaussians] = network;
  if (layers.result_widths().size() != 1) return false;
  const size_t width = layers.result_widths().front();
  if (gaussians && (gaussians->centre.size() != width || gaussians->radius.size() != width ||
                    gaussians->log_std.size() != width)) {
    return false;
  }
  if (conv) return conv->options().outputs() == layers.inputs();
  return scaling.mean.size() == layers.inputs() && scaling.scale.size() == layers.inputs();
}

bool gives(const PolicyNetwork& network, Actions actions) {
  const size_t width = network.layers.result_widths().front();
  return actions.row_bytes == (network.gaussians ? width * sizeof(float) : sizeof(int64_t));
}

bool takes(const PolicyNetwork& network, const Observations& observations) {
  if (!network.conv) return network.layers.inputs() == observations.size;
  return network.conv->options().inputs() == observations.size && !observations.are_doubles;
}

}  // namespace

void NativePolicy::load(PolicyNetwork network, int64_t version) {
  if (!is_whole(network)) throw std::invalid_argument("the parts do not fit each other");
  auto owned = std::make_unique<const PolicyNetwork>(std::move(network));
  const std::scoped_lock lock(mutex_);
  std::swap(network_, owned);
  version_ = version;
  is_current_ = true;
}

int64_t NativePolicy::act(const Observations& observations, Actions actions, float* log_prob) {
  const std::scoped_lock lock(mutex_);
  if (!network_ || !takes(*network_, observations) || !gives(*network_, actions)) {
    throw std::invalid_argument("the observations or the actions do not fit the network");
  }
  const auto start = std::chrono::steady_clock::now();
  const size_t width = network_->layers.result_widths().front();
  for (size_t top = 0; top < observations.rows; top += kBlock) {
    const size_t count = std::min(kBlock, observations.rows - top);
    forward(observations.part(top, count));
    if (const auto& gaussians = network_->gaussians) {
      sample(*gaussians, count, static_cast<float*>(actions.data) + (top * width), log_prob + top);
    } else {
      std::generate_n(with_room(uniform_, count), count, [&] { return uniform(random_); });
      draw_choices(output_.data(), uniform_.data(), count, width,
                   static_cast<int64_t*>(actions.data) + top, log_prob + top);
    }
  }
  const std::chrono::duration<double> spent = std::chrono::steady_clock::now() - start;
  seconds_in_act_ = seconds_in_act_ + spent.count();
  return version_;
}

std::vector<float> NativePolicy::outputs(const Observations& observations) {
  const std::scoped_lock lock(mutex_);
  if (!network_ || !takes(*network_, observations)) {
    throw std::invalid_argument("the observations do not fit the network");
  }
  const size_t width = network_->layers.result_widths().front();
  std::vector<float> result(observations.rows * width);
  for (size_t top = 0; top < observations.rows; top += kBlock) {
    const size_t count = std::min(kBlock, observations.rows - top);
    forward(observations.part(top, count));
    std::copy_n(output_.data(), count * width, &result[top * width]);
  }
  return result;
}

void NativePolicy::forward(const Observations& observations) {
  const auto& [scaling, conv, layers, gaussians] = *network_;
  float* input = with_room(input_, observations.rows * layers.inputs());
  if (conv) {
    conv->apply(observations, input);
  } else if (observations.are_bytes) {
    write_scaled<uint8_t>(observations, scaling, input);
  } else if (observations.are_doubles) {
    write_scaled<double>(observations, scaling, input);
  } else {
    write_scaled<float>(observations, scaling, input);
  }
  float* output = with_room(output_, observations.rows * layers.result_widths().front());
  layers.apply(input, observations.rows, {output}, with_room(kept_, layers.kept_size(1)), false);
}

void NativePolicy::sample(const Gaussians& gaussians, size_t rows, float* action, float* log_prob) {
  std::normal_distribution<float> normal;
  const float* output = output_.data();
  for (size_t row = 0; row < rows; ++row) {
    log_prob[row] = 0;
    for (size_t at = 0; at < gaussians.centre.size(); ++at, ++output, ++action) {
      const float mean = gaussians.centre[at] + (gaussians.radius[at] * *output);
      const float deviation = std::exp(gaussians.log_std[at]);
      *action = mean + (deviation * normal(random_));
      // From the action as it was rounded, which is what the learner will see.
      const float distance = (*action - mean) / deviation;
      log_prob[row] -= (0.5F * distance * distance) + gaussians.log_std[at] + kHalfLogTwoPi;
    }
  }
}

}  // namespace torchbeast
