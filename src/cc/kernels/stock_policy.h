// The policy of a small stock network, so that acting needs neither Python nor the GIL.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <random>
#include <vector>

#include "kernels/activations.h"
#include "kernels/sparse_conv.h"
#include "kernels/vectors.h"

namespace torchbeast {

struct Weights {
  AlignedFloats weight;  // [outputs, inputs]
  AlignedFloats bias;    // [outputs]

  size_t outputs() const { return bias.size(); }
  size_t inputs() const { return weight.size() / bias.size(); }
};

struct StockNetwork {
  std::unique_ptr<const SparseConv> conv;  // May be null.
  // Each is followed by `activation`, but for the last, which gives the logits.
  std::vector<Weights> layers;
  Activation activation = Activation::kTanh;
};

// One thread may load while another acts. Each waits only for the other's call to end.
class StockPolicy {
 public:
  explicit StockPolicy(uint64_t seed) : random_(seed) {}

  // Throws std::invalid_argument unless each layer fits the one before, and the dense kernels.
  void load(StockNetwork network, int64_t version);

  // Samples an action for each row, and returns the version of the weights.
  // Throws std::invalid_argument if the first layer does not take `observations`.
  int64_t act(const Observations& observations, int64_t* action, float* log_prob);

  double seconds_in_act() const { return seconds_in_act_; }

 private:
  bool takes(const Observations& observations) const;
  const float* logits_of(const Observations& observations);

  std::atomic<double> seconds_in_act_ = 0;

  std::mutex mutex_;      // Guards all that follows.
  StockNetwork network_;  // The weights of its hidden layers are packed.
  int64_t version_ = 0;
  std::mt19937_64 random_;
  AlignedFloats hidden_, next_, uniform_;
};

}  // namespace torchbeast
