#include "kernels/losses.h"

#include <algorithm>
#include <cmath>
#include <stdexcept>
#include <vector>

#include "kernels/softmax.h"

namespace torchbeast {
namespace {

// As in learning/diagnostics.py.
constexpr float kMaxLogRatio = 3;
// As in learning/ppo.py.
constexpr float kRuledOut = -1e6F;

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

struct Objective {
  float value;
  float slope;  // By the action's log-probability.
};

Objective clipped_objective(float log_ratio, float ratio, float advantage, float clip_ratio) {
  const float clipped = std::clamp(ratio, 1 - clip_ratio, 1 + clip_ratio) * advantage;
  const float value = std::min(ratio * advantage, clipped);
  return {value, clipped < ratio * advantage || log_ratio > kMaxLogRatio ? 0 : value};
}

// Returns one column's weighted barrier, and writes its gradient by `log_probs` to `slopes`.
// Both are [T, B, choices].
double barrier_of(const LossInputs& in, size_t column, size_t choices, const float* log_probs,
                  float* slopes) {
  std::vector<size_t> starts;
  float weight = 0;
  for (size_t cell = column; cell < in.length * in.width; cell += in.width) {
    if (!in.valid[cell]) continue;
    starts.push_back(cell * choices);
    weight += in.settings.barrier_cost * in.share_left[cell];
  }
  double sum = 0;
  size_t allowed = 0;
  for (size_t choice = 0; choice < choices; ++choice) {
    float top = kRuledOut;
    for (const size_t start : starts) top = std::max(top, log_probs[start + choice]);
    if (top <= kRuledOut / 2) continue;
    float total = 0;
    for (const size_t start : starts) {
      slopes[start + choice] = std::exp(log_probs[start + choice] - top);
      total += slopes[start + choice];
    }
    for (const size_t start : starts) slopes[start + choice] /= total;
    sum += top + std::log(total / static_cast<float>(starts.size()));
    ++allowed;
  }
  const float factor = -weight / static_cast<float>(std::max<size_t>(allowed, 1));
  for (const size_t start : starts) {
    for (size_t choice = 0; choice < choices; ++choice) slopes[start + choice] *= factor;
  }
  return factor * sum;
}

}  // namespace

LossTerms stock_loss(const LossInputs& in, const float* log_prob, const float* entropy,
                     float* of_log_prob, float* of_value) {
  const LossSettings& settings = in.settings;
  const size_t steps = in.length * in.width;
  const bool is_ppo = settings.kind == LossKind::kPpo;
  std::fill_n(of_log_prob, steps, 0.0F);
  std::fill_n(of_value, steps + in.width, 0.0F);
  LossTerms terms;
  Moments entropies;
  Moments divergences;
  Moments clips;
  Moments errors;
  Moments targets;
  // Each target less its value. It stays zero at an invalid step, which stops the trace.
  std::vector<float> correction(steps + in.width);
  for (size_t cell = steps; cell-- > 0;) {
    if (!in.valid[cell]) continue;
    const float start = is_ppo ? in.anchor_log_prob[cell] : in.acting_log_prob[cell];
    const float log_ratio = log_prob[cell] - start;
    const float capped = std::min(log_ratio, kMaxLogRatio);
    const float ratio = std::exp(capped);
    const float divergence = ratio - 1 - capped;
    const size_t next = cell + in.width;
    const float future = in.value[next] + (settings.trace_lambda * correction[next]);
    const float discount = in.terminated[cell] ? 0 : settings.discount;
    const float error = in.reward[cell] + (discount * future) - in.value[cell];
    // With both of V-trace's weights clipped at 1, the correction is also IMPALA's advantage.
    const float rho = is_ppo ? std::exp(start - in.acting_log_prob[cell]) : ratio;
    const float advantage = std::min(rho, 1.0F) * error;
    correction[cell] = advantage;

    const float scale = is_ppo ? 1 / in.advantage_size[cell] : 1;
    Objective objective{log_prob[cell] * advantage, advantage};
    if (settings.kind != LossKind::kImpala) {
      const float own = is_ppo ? advantage * scale : error;
      objective = clipped_objective(log_ratio, ratio, own, settings.clip_ratio);
    }
    const float kl_cost = settings.kl_cost * scale;
    of_log_prob[cell] = (log_ratio > kMaxLogRatio ? 0 : kl_cost * (ratio - 1)) - objective.slope;
    of_value[cell] = -settings.baseline_cost * scale * advantage;
    terms.policy += (kl_cost * divergence) - objective.value;
    terms.baseline += 0.5F * settings.baseline_cost * scale * advantage * advantage;
    terms.entropy -= settings.entropy_cost * entropy[cell];
    entropies.add(entropy[cell]);
    divergences.add(divergence);
    clips.add(std::abs(ratio - 1) > settings.clip_ratio ? 1 : 0);
    errors.add(advantage);
    targets.add(in.value[cell] + advantage);
  }
  terms.mean_entropy = entropies.mean();
  terms.approx_kl = divergences.mean();
  terms.clip_fraction = clips.mean();
  if (targets.variance() > 0) {
    terms.explained_variance = 1 - (errors.variance() / targets.variance());
  }
  return terms;
}

LossTerms categorical_loss(const LossInputs& in, const float* logits, size_t choices,
                           const int64_t* action, float* of_logits, float* of_value) {
  const size_t steps = in.length * in.width;
  std::vector<float> probs(steps * choices);
  std::vector<float> log_probs(steps * choices);
  std::vector<float> log_prob(steps);
  std::vector<float> entropy(steps);
  Softmax policy(choices);
  for (size_t cell = 0; cell < steps; ++cell) {
    if (!in.valid[cell]) continue;
    const auto taken = static_cast<size_t>(action[cell]);
    if (taken >= choices) throw std::invalid_argument("an action is outside the policy");
    policy.read(logits + (cell * choices));
    for (size_t choice = 0, at = cell * choices; choice < choices; ++choice, ++at) {
      probs[at] = policy.prob(choice);
      log_probs[at] = policy.log_prob(choice);
      entropy[cell] -= probs[at] * log_probs[at];
    }
    log_prob[cell] = policy.log_prob(taken);
  }
  std::vector<float> of_log_prob(steps);
  LossTerms terms = stock_loss(in, log_prob.data(), entropy.data(), of_log_prob.data(), of_value);

  // First by the log-probabilities, and then through their softmax.
  std::fill_n(of_logits, (steps + in.width) * choices, 0.0F);
  for (size_t column = 0; in.settings.barrier_cost > 0 && column < in.width; ++column) {
    terms.barrier += barrier_of(in, column, choices, log_probs.data(), of_logits);
  }
  for (size_t cell = 0; cell < steps; ++cell) {
    if (!in.valid[cell]) continue;
    const size_t start = cell * choices;
    of_logits[start + static_cast<size_t>(action[cell])] += of_log_prob[cell];
    float total = 0;
    for (size_t at = start; at < start + choices; ++at) total += of_logits[at];
    for (size_t at = start; at < start + choices; ++at) {
      const float slope = (in.settings.entropy_cost * (log_probs[at] + entropy[cell])) - total;
      of_logits[at] = logits[at] < kImpossible ? 0 : of_logits[at] + (probs[at] * slope);
    }
  }
  return terms;
}

}  // namespace torchbeast
