// A categorical distribution, as agents/distributions.py has it.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <vector>

namespace torchbeast {

// Minus infinity, without its NaN.
constexpr float kImpossible = -1e30F;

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

  // As torch draws: each choice waits its `exponential` over its weight, and the first one wins.
  size_t race(const float* exponential) const {
    size_t best = 0;
    for (size_t choice = 1; choice < weights_.size(); ++choice) {
      if (weights_[choice] / exponential[choice] > weights_[best] / exponential[best])
        best = choice;
    }
    return best;
  }

 private:
  std::vector<float> shifted_;
  std::vector<float> weights_;
  float total_ = 0;
  float log_total_ = 0;
};

// Draws one of `choices` for each of `rows`, from `logits` [rows, choices] and `noise` [rows,
// width]. With a `width` of 1 that is uniform in [0, 1), and otherwise exponential for each choice.
inline void draw_choices(const float* logits, const float* noise, size_t width, size_t rows,
                         size_t choices, int64_t* choice, float* log_prob) {
  Softmax policy(choices);
  for (size_t row = 0; row < rows; ++row) {
    policy.read(logits + (row * choices));
    const size_t drawn =
        width == 1 ? policy.invert(noise[row]) : policy.race(noise + (row * width));
    choice[row] = static_cast<int64_t>(drawn);
    log_prob[row] = policy.log_prob(drawn);
  }
}

}  // namespace torchbeast
