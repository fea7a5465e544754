// The stock losses of learning/losses.py and learning/ppo.py, with their gradients, in one pass.
#pragma once

#include <cstddef>
#include <cstdint>

namespace torchbeast {

enum class LossKind : uint8_t { kImpala, kAppo, kPpo };

struct LossSettings {
  LossKind kind = LossKind::kImpala;
  float discount = 0;
  float trace_lambda = 0;
  float baseline_cost = 0;
  float entropy_cost = 0;
  float clip_ratio = 0;
  float kl_cost = 0;  // This and the next are zero unless the kind is kPpo.
  float barrier_cost = 0;
};

struct LossInputs {
  LossSettings settings;
  size_t length = 0;                       // T
  size_t width = 0;                        // B
  const float* value = nullptr;            // [T + 1, B]
  const float* acting_log_prob = nullptr;  // [T, B], as are all that follow.
  const float* reward = nullptr;
  const bool* terminated = nullptr;
  const bool* valid = nullptr;
  const float* anchor_log_prob = nullptr;  // Only kPpo reads the last three.
  const float* advantage_size = nullptr;
  const float* share_left = nullptr;
};

struct LossTerms {
  double policy = 0;
  double baseline = 0;
  double entropy = 0;
  double barrier = 0;
  // As in learning/diagnostics.py.
  double mean_entropy = 0;
  double approx_kl = 0;
  double clip_fraction = 0;
  double explained_variance = 0;
};

// For any policy, from its `log_prob` and `entropy` [T, B]. It leaves out the barrier. The gradient
// by the entropy is minus its cost at each valid step.
LossTerms stock_loss(const LossInputs& in, const float* log_prob, const float* entropy,
                     float* of_log_prob, float* of_value);

// For `logits` [T + 1, B, choices]. Throws std::invalid_argument if an action is no choice.
LossTerms categorical_loss(const LossInputs& in, const float* logits, size_t choices,
                           const int64_t* action, float* of_logits, float* of_value);

}  // namespace torchbeast
