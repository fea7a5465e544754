// The stock MLP's policy, so that acting needs neither Python nor the GIL.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <mutex>
#include <random>
#include <vector>

namespace torchbeast {

struct Weights {
  std::vector<float> weight;  // [outputs, inputs]
  std::vector<float> bias;    // [outputs]

  size_t outputs() const { return bias.size(); }
  size_t inputs() const { return weight.size() / bias.size(); }
};

// One thread may load while another acts. Each waits only for the other's call to end.
class MlpPolicy {
 public:
  explicit MlpPolicy(uint64_t seed) : random_(seed) {}

  // Tanh layers as dense_tanh takes them, and then the layer of the logits. Throws
  // std::invalid_argument unless each fits the one before.
  void load(std::vector<Weights> layers, int64_t version);

  // Samples for `observation` [rows, inputs], and returns the version of the weights.
  // Throws std::invalid_argument if those are not the first layer's inputs.
  int64_t act(const float* observation, size_t rows, size_t inputs, int64_t* action,
              float* log_prob);

  double seconds_in_act() const { return seconds_in_act_; }

 private:
  std::atomic<double> seconds_in_act_ = 0;

  std::mutex mutex_;  // Guards all that follows.
  std::vector<Weights> layers_;
  int64_t version_ = 0;
  std::mt19937_64 random_;
  std::vector<float> hidden_, next_, uniform_;
};

}  // namespace torchbeast
