#include "kernels/kernels.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <stdexcept>
#include <vector>

#include "kernels/instruction_sets.h"

namespace torchbeast {
namespace {

// As in agents/distributions.py: minus infinity, without its NaN.
constexpr float kImpossible = -1e30F;
// As in learning/diagnostics.py.
constexpr float kMaxLogRatio = 3;

// For |x| < 80, in arithmetic that a compiler can vectorise: 2^n times a Taylor series.
[[gnu::always_inline]] inline float small_exp(float x) {
  constexpr float kLog2E = 1.44269504F;
  constexpr float kLn2 = 0.69314718F;
  // Adding 1.5 * 2^23 rounds to a whole number, and leaves it in the lowest bits.
  constexpr float kRounder = 12582912.0F;
  const float shifted = (x * kLog2E) + kRounder;
  const float rest = x - ((shifted - kRounder) * kLn2);
  // Not a loop, which might be left rolled, and then the caller's would not be vectorised.
  const float tail = (((rest * (1.0F / 720)) + (1.0F / 120)) * rest) + (1.0F / 24);
  const float middle = (((tail * rest) + (1.0F / 6)) * rest) + 0.5F;
  const float series = (((middle * rest) + 1) * rest) + 1;
  uint32_t bits = 0;
  std::memcpy(&bits, &shifted, sizeof(bits));
  bits = (bits + 127) << 23U;
  float power = 0;
  std::memcpy(&power, &bits, sizeof(power));
  return series * power;
}

// One row's distribution. A NaN among the logits makes all of it NaN.
class Softmax {
 public:
  explicit Softmax(size_t choices) : shifted_(choices), weights_(choices) {}

  void read(const float* logits) {
    const float top = std::max(*std::max_element(logits, logits + shifted_.size()), kImpossible);
    total_ = 0;
    for (size_t choice = 0; choice < shifted_.size(); ++choice) {
      shifted_[choice] = std::max(logits[choice], kImpossible) - top;
      weights_[choice] = std::exp(shifted_[choice]);
      total_ += weights_[choice];
    }
    log_total_ = std::log(total_);
  }

  float prob(size_t choice) const { return weights_[choice] / total_; }
  float log_prob(size_t choice) const { return shifted_[choice] - log_total_; }

  // The draw is in (0, total], so it cannot land on a choice of weight zero.
  size_t invert(float uniform) const {
    const float draw = total_ * (1 - uniform);
    size_t choice = 0;
    float sum = weights_[0];
    while (sum < draw && choice + 1 < weights_.size()) sum += weights_[++choice];
    return choice;
  }

 private:
  std::vector<float> shifted_;
  std::vector<float> weights_;
  float total_ = 0;
  float log_total_ = 0;
};

class Moments {
 public:
  void add(double value) {
    count_ += 1;
    sum_ += value;
    squares_ += value * value;
  }

  double mean() const { return sum_ / std::max(count_, 1.0); }
  double variance() const { return (squares_ / std::max(count_, 1.0)) - (mean() * mean()); }

 private:
  double count_ = 0;
  double sum_ = 0;
  double squares_ = 0;
};

// Of -advantage * log_prob(action) - entropy_cost * entropy. Returns the entropy.
float write_policy_gradient(const Softmax& policy, const LossInputs& in, size_t cell,
                            float advantage, float* gradient) {
  float entropy = 0;
  for (size_t choice = 0; choice < in.choices; ++choice) {
    entropy -= policy.prob(choice) * policy.log_prob(choice);
  }
  for (size_t choice = 0; choice < in.choices; ++choice) {
    const bool is_taken = static_cast<int64_t>(choice) == in.action[cell];
    const float slope = advantage + (in.entropy_cost * (policy.log_prob(choice) + entropy));
    const bool is_ruled_out = in.logits[(cell * in.choices) + choice] < kImpossible;
    gradient[choice] =
        is_ruled_out ? 0 : (policy.prob(choice) * slope) - (is_taken ? advantage : 0);
  }
  return entropy;
}

}  // namespace

void tanh_of(const float* values, float* result, size_t count) {
  vectorized([=](auto /*lanes*/) {
    for (size_t index = 0; index < count; ++index) {
      const float doubled = std::min(std::max(2 * values[index], -30.0F), 30.0F);
      result[index] = 1 - (2 / (small_exp(doubled) + 1));
    }
  });
}

void draw_choices(const float* logits, const float* uniform, size_t rows, size_t choices,
                  int64_t* choice, float* log_prob) {
  Softmax policy(choices);
  for (size_t row = 0; row < rows; ++row) {
    policy.read(logits + (row * choices));
    const size_t drawn = policy.invert(uniform[row]);
    choice[row] = static_cast<int64_t>(drawn);
    log_prob[row] = policy.log_prob(drawn);
  }
}

LossTerms stock_loss(const LossInputs& in, float* logits_gradient, float* value_gradient) {
  const size_t steps = in.length * in.width;
  std::fill_n(logits_gradient, (steps + in.width) * in.choices, 0.0F);
  std::fill_n(value_gradient, steps + in.width, 0.0F);
  LossTerms terms;
  Moments entropies;
  Moments divergences;
  Moments clips;
  Moments errors;
  Moments targets;
  Softmax policy(in.choices);
  // Each target less its value. It stays zero at an invalid step, which stops the trace.
  std::vector<float> correction(steps + in.width);
  for (size_t cell = steps; cell-- > 0;) {
    if (!in.valid[cell]) continue;
    const auto action = static_cast<size_t>(in.action[cell]);
    if (action >= in.choices) throw std::invalid_argument("an action is outside the policy");
    policy.read(in.logits + (cell * in.choices));
    const float log_prob = policy.log_prob(action);
    const float log_ratio = log_prob - in.acting_log_prob[cell];
    const float ratio = std::exp(std::min(log_ratio, kMaxLogRatio));
    const size_t next = cell + in.width;
    const float future = in.value[next] + (in.trace_lambda * correction[next]);
    const float discount = in.terminated[cell] ? 0 : in.discount;
    const float error = in.reward[cell] + (discount * future) - in.value[cell];
    // With both of V-trace's weights clipped at 1, the correction is also IMPALA's advantage.
    const float advantage = std::min(ratio, 1.0F) * error;
    correction[cell] = advantage;

    float objective = log_prob * advantage;
    float slope = advantage;  // Of the objective, by log_prob.
    if (in.is_appo) {
      const float clipped = std::clamp(ratio, 1 - in.clip_ratio, 1 + in.clip_ratio) * error;
      objective = std::min(ratio * error, clipped);
      slope = clipped < ratio * error || log_ratio > kMaxLogRatio ? 0 : objective;
    }
    value_gradient[cell] = -in.baseline_cost * advantage;
    const float entropy =
        write_policy_gradient(policy, in, cell, slope, logits_gradient + (cell * in.choices));
    terms.policy -= objective;
    terms.baseline += 0.5F * in.baseline_cost * advantage * advantage;
    terms.entropy -= in.entropy_cost * entropy;
    entropies.add(entropy);
    divergences.add(ratio - 1 - std::min(log_ratio, kMaxLogRatio));
    clips.add(std::abs(ratio - 1) > in.clip_ratio ? 1 : 0);
    errors.add(advantage);
    targets.add(in.value[cell] + advantage);
  }
  terms.mean_entropy = entropies.mean();
  terms.approx_kl = divergences.mean();
  terms.clip_fraction = clips.mean();
  if (targets.variance() > 0)
    terms.explained_variance = 1 - (errors.variance() / targets.variance());
  return terms;
}

}  // namespace torchbeast
