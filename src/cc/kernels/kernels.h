// Maths for small networks on the CPU, where each torch call costs more than its
// arithmetic. Each kernel has a plain twin in torch, which the tests compare it with.
#pragma once

#include <cstddef>
#include <cstdint>

namespace torchbeast {

// Within 3e-7 of the true tanh. `result` may be `values`.
void tanh_of(const float* values, float* result, size_t count);

// Draws one of `choices` for each of `rows`, by inverting the cumulative
// distribution of `logits` [rows, choices] at `uniform` [rows], which is in [0, 1).
void draw_choices(const float* logits, const float* uniform, size_t rows, size_t choices,
                  int64_t* choice, float* log_prob);

struct LossInputs {
  size_t length = 0;  // T
  size_t width = 0;   // B
  size_t choices = 0;
  const float* logits = nullptr;    // [T + 1, B, choices]
  const float* value = nullptr;     // [T + 1, B]
  const int64_t* action = nullptr;  // [T, B], as are the next four.
  const float* acting_log_prob = nullptr;
  const float* reward = nullptr;
  const bool* terminated = nullptr;
  const bool* valid = nullptr;
  float discount = 0;
  float trace_lambda = 0;
  float baseline_cost = 0;
  float entropy_cost = 0;
  float clip_ratio = 0;
  bool is_appo = false;
};

struct LossTerms {
  double policy = 0;
  double baseline = 0;
  double entropy = 0;
  // As in learning/diagnostics.py.
  double mean_entropy = 0;
  double approx_kl = 0;
  double clip_fraction = 0;
  double explained_variance = 0;
};

// The weighted terms of IMPALA's or APPO's loss, and the gradient of their sum. Throws
// std::invalid_argument if an action is no choice.
LossTerms stock_loss(const LossInputs& in, float* logits_gradient, float* value_gradient);

}  // namespace torchbeast
