#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "bytes.h"
#include "pool/rollout_store.h"

namespace torchbeast {

// The arrays through which the pool and the agent trade one batch. Each holds
// one leaf for up to `capacity` envs.
struct BatchArrays {
  size_t capacity = 0;
  std::vector<MutableBytes> steps;  // Written by the pool.
  std::vector<MutableBytes> state;
  std::vector<MutableBytes> answers;  // Written by the agent.
  std::vector<MutableBytes> next_state;
  std::vector<MutableBytes> env_id;  // One int64 array for the pool to write, or none.
};

// What an env reports for one row.
struct Arrival {
  const char* const* observation = nullptr;  // One array for each leaf.
  size_t position = 0;                       // The env's place in those arrays.
  float reward = 0;
  bool first = false;
  bool terminated = false;
  bool truncated = false;
};

inline Arrival arrival_at(const Block& block, size_t env) {
  return {block.observation.data(),
          env,
          load<float>(block.reward + (env * sizeof(float))),
          block.first[env] != 0,
          block.terminated[env] != 0,
          block.truncated[env] != 0};
}

// Turns the rows of one env, or of one player in it, into columns. The rule for episode boundaries
// lives here (docs/architecture.md). For one thread; never blocks.
class ColumnWriter {
 public:
  ColumnWriter(RolloutStore& store, int64_t env_id, ConstBytes initial_state);
  ColumnWriter(ColumnWriter&&) = default;
  ~ColumnWriter();

  // If not, the next row must be a `first` row.
  bool in_episode() const { return in_episode_; }

  // The episode was cut, so the step into the next row is invalid.
  void cut_episode() { in_episode_ = false; }

  // Whether the next row is row T. If so, room must be reserved in the store.
  bool next_row_finishes() const { return row_ == store_.unroll_length(); }

  // Writes the env's half of a row, and shows it to the agent at `index`.
  void begin_row(const Arrival& arrival, const BatchArrays& batch, size_t index);

  // Books an episode that ended with the row just begun.
  void add_episode(Episode episode) { column_->tally.episodes.push_back(episode); }

  // Writes the agent's half, and hands over the column if it is full.
  void end_row(const BatchArrays& batch, size_t index, int64_t policy_version);

  // The last row that was ended.
  const char* last_row() const { return row(row_ - 1); }

 private:
  char* row(size_t index) const { return &column_->rows[index * store_.layout().row_size]; }
  std::unique_ptr<Column> new_column();

  RolloutStore& store_;
  int64_t env_id_;
  std::vector<char> state_;  // Before the next row.
  std::unique_ptr<Column> column_;
  size_t row_ = 0;
  bool in_episode_ = false;
  bool owes_end_ = false;  // As in_episode_, but a cut leaves it set.
  int64_t episode_step_ = 0;
};

}  // namespace torchbeast
