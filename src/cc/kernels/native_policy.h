// A static agent's recorded policy, so that acting needs neither Python nor the GIL.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <random>
#include <vector>

#include "kernels/dense.h"
#include "kernels/sparse_conv.h"
#include "kernels/vectors.h"

namespace torchbeast {

// Each value becomes (value - mean) * scale, clamped to the limit either way.
struct Scaling {
  std::vector<double> mean, scale;
  float limit = 0;
};

// Each action has the mean centre + radius * output.
struct Gaussians {
  std::vector<float> centre, radius, log_std;
};

struct PolicyNetwork {
  Scaling scaling;  // Unused before a convolution, which has a divisor of its own.
  std::optional<SparseConv> conv;
  DenseNetwork layers;                 // With one result.
  std::optional<Gaussians> gaussians;  // With none, that result is logits.
};

// Room for so many bytes of each row's action: one int64, or a float for each Gaussian.
struct Actions {
  void* data = nullptr;
  size_t row_bytes = 0;
};

// One thread may load while another acts. Each waits only for the other's call to end.
class NativePolicy {
 public:
  explicit NativePolicy(uint64_t seed) : random_(seed) {}

  // Throws std::invalid_argument unless the parts of `network` fit each other.
  void load(PolicyNetwork network, int64_t version);

  // Until the next load, a loop that acts with it should stop. It can still finish its batch.
  void suspend() { is_current_ = false; }
  bool is_current() const { return is_current_; }

  // Samples an action for each row, and returns the version of the weights.
  // Throws std::invalid_argument unless the network takes `observations` and gives `actions`.
  int64_t act(const Observations& observations, Actions actions, float* log_prob);

  // What `act` would sample from, [rows, outputs], for a caller that draws by itself.
  std::vector<float> outputs(const Observations& observations);

  double seconds_in_act() const { return seconds_in_act_; }

 private:
  void forward(const Observations& observations);
  void sample(const Gaussians& gaussians, size_t rows, float* action, float* log_prob);

  std::atomic<bool> is_current_ = false;
  std::atomic<double> seconds_in_act_ = 0;

  std::mutex mutex_;  // Guards all that follows.
  std::unique_ptr<const PolicyNetwork> network_;
  int64_t version_ = 0;
  std::mt19937_64 random_;
  AlignedFloats input_, kept_, output_, uniform_;
};

}  // namespace torchbeast
