#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "bytes.h"
#include "pool/row_layout.h"
#include "pool/wire.h"
#include "waker.h"

namespace torchbeast {

// What happened in some columns.
struct Tally {
  int64_t valid_steps = 0;
  int64_t episode_step_sum = 0;  // Of each valid step's position in its episode.
  std::vector<Episode> episodes;
  int64_t lost_episodes = 0;  // Cut short by a replacement or a lost link.
};

// One env's part of a rollout.
struct Column {
  std::vector<char> rows;   // T + 1 packed rows.
  std::vector<char> state;  // Before row 0.
  int64_t env_id = 0;
  Tally tally;
};

// Where a rollout of T steps and B columns is written: one array for each leaf.
struct RolloutArrays {
  std::vector<MutableBytes> steps;        // [T + 1, B]
  std::vector<MutableBytes> extras;       // [T + 1, B]
  std::vector<MutableBytes> decisions;    // [T, B]: action, log_prob, policy_version
  std::vector<MutableBytes> transitions;  // [T, B]: terminated, valid
  std::vector<MutableBytes> state;        // [B]
  MutableBytes env_id;                    // [B], int64
};

struct RolloutSummary {
  Tally tally;
  int64_t oldest_version = 0;
  double mean_version = 0;
  size_t queued_columns = 0;   // Left waiting.
  size_t dropped_columns = 0;  // Too old, since the last rollout.
};

// All column storage, and the queue of finished columns between the acting
// thread and the learner. Thread-safe; never blocks.
class RolloutStore {
 public:
  // `queue_limit`, at least `batch_size` and 1, is where has_room() turns false. With a
  // `batch_size` of 0 it keeps no finished column, which is for a policy that does not learn.
  RolloutStore(RowLayout layout, size_t unroll_length, size_t batch_size, size_t queue_limit);

  const RowLayout& layout() const { return layout_; }
  size_t unroll_length() const { return unroll_length_; }
  size_t batch_size() const { return batch_size_; }

  // Allocates all that `num_envs` envs in groups of up to `largest_group` can need.
  void provide_for(size_t num_envs, size_t largest_group);

  // An empty column for an env to fill, and the way back for an unfinished one.
  std::unique_ptr<Column> acquire();
  void release(std::unique_ptr<Column> column);

  // This is the back-pressure: false while the queue is at its limit. A group's envs must go on
  // together, so a reserve() that follows may pass the limit.
  bool has_room();
  void reserve(size_t count);
  void finish(std::unique_ptr<Column> column);

  // Woken when columns leave the queue, so that has_room() is worth another try.
  Waker& room() { return room_; }
  // Woken when the queue reaches `batch_size`, and by close().
  Waker& filled() { return filled_; }

  // The finished columns, after dropping those begun before `min_version`. Nothing once closed.
  std::optional<size_t> count(int64_t min_version);

  // Writes the columns that finished first: as many as `arrays` has, and at most count().
  RolloutSummary take(const RolloutArrays& arrays);

  void close();

 private:
  using Columns = std::vector<std::unique_ptr<Column>>;

  void check(const RolloutArrays& arrays, size_t width) const;
  void drop_older_than(int64_t min_version);  // Needs mutex_.
  int64_t version(const Column& column, size_t row) const;
  void write(const Columns& columns, const RolloutArrays& arrays) const;
  RolloutSummary summarise(const Columns& columns) const;

  const RowLayout layout_;
  const size_t unroll_length_;
  const size_t batch_size_;
  const size_t queue_limit_;
  Fields decision_fields_;
  Fields transition_fields_;
  Waker room_;
  Waker filled_;

  std::mutex mutex_;  // Guards all that follows.
  Columns free_;
  std::deque<std::unique_ptr<Column>> finished_;
  size_t allocated_ = 0;
  size_t claimed_ = 0;  // Reserved, finished, or being copied out.
  size_t dropped_ = 0;
  bool closed_ = false;
};

// Blocks until one of `stores` has a whole rollout, and returns the count() of each. Returns
// nothing after `timeout_seconds`, or once a store is closed.
std::optional<std::vector<size_t>> wait_for_rollout(
    const std::vector<std::shared_ptr<RolloutStore>>& stores,
    const std::vector<int64_t>& min_versions, double timeout_seconds);

}  // namespace torchbeast
