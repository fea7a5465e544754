// A static agent's recorded policy, so that acting needs neither Python nor the GIL.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <random>
#include <variant>
#include <vector>

#include "kernels/dense.h"
#include "kernels/recurrence.h"
#include "kernels/sparse_conv.h"
#include "kernels/vectors.h"

namespace torchbeast {

// Each value becomes (value - mean) * scale, clamped to the limit either way.
struct Scaling {
  std::vector<double> mean, scale;
  float limit = 0;
};

// Each value sets the input at that value plus its offset to 1, and the others are 0.
struct OneHot {
  std::vector<int64_t> offsets;
};

// Each action has the mean centre + radius * output.
struct Gaussians {
  std::vector<float> centre, radius, log_std;
};

// Its parts run in this order.
struct PolicyNetwork {
  std::variant<Scaling, OneHot, SparseConv> reader;
  std::optional<DenseNetwork> torso;  // With one result, as have the `layers`.
  std::vector<Recurrence> core;       // All of one cell and size. Episodes start from zeros.
  DenseNetwork layers;
  std::optional<Gaussians> gaussians;  // With none, the `layers` give logits.
};

// One row of each env.
struct PolicyBatch {
  Observations observations;
  const bool* first = nullptr;
  // Each vector of the core's state, [rows, state_size], which is its layers times their size.
  std::vector<const float*> state;
  std::vector<float*> next_state;
  size_t state_size = 0;
  void* actions = nullptr;
  size_t action_bytes = 0;  // Of one row: an int64, or a float for each Gaussian.
  float* log_prob = nullptr;
};

// Random numbers [rows, width] that were drawn elsewhere: a standard normal one for each Gaussian,
// one in [0, 1) for all choices, or a standard exponential one for each choice.
struct Noise {
  const float* values = nullptr;
  size_t width = 0;
};

// One thread acts, and any may load meanwhile. Neither waits for the other's work.
class NativePolicy {
 public:
  explicit NativePolicy(uint64_t seed) : random_(seed) {}

  // From the next `act` on. Throws std::invalid_argument unless the parts fit each other.
  void load(PolicyNetwork network, int64_t version);

  // Until the next load, a loop that acts with it should stop. It can still finish its batch.
  void suspend() { is_current_ = false; }
  bool is_current() const { return is_current_; }

  // Samples an action for the first `rows`, and returns the version of the weights. With no
  // `noise` it draws its own. Throws std::invalid_argument unless all fit the network.
  int64_t act(const PolicyBatch& batch, size_t rows, std::optional<Noise> noise);

 private:
  struct Loaded {
    PolicyNetwork network;
    int64_t version = 0;
  };
  // Consecutive rows of a batch, at most kBlock.
  struct Block {
    const PolicyBatch& batch;
    size_t top, count;
  };

  // Each leaves its result in `hidden_`, and the last two read it there.
  void read(const PolicyNetwork& network, const Block& block);
  void run(const DenseNetwork& layers, size_t count);
  void remember(const Recurrence& layer, size_t position, const Block& block);

  Noise draw(const PolicyNetwork& network, size_t count);

  std::atomic<bool> is_current_ = false;
  std::mutex mutex_;
  std::shared_ptr<const Loaded> loaded_;  // Guarded by mutex_.

  // Used only by the acting thread.
  std::mt19937_64 random_;
  AlignedFloats hidden_, next_, kept_, zeros_, noise_;
};

}  // namespace torchbeast
