#pragma once

#include <chrono>
#include <condition_variable>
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
// thread and the learner. Every method is thread-safe; only take() blocks.
class RolloutStore {
 public:
  // `queue_limit`, at least `batch_size`, is where reserve() starts to refuse.
  RolloutStore(RowLayout layout, size_t unroll_length, size_t batch_size, size_t queue_limit);

  const RowLayout& layout() const { return layout_; }
  size_t unroll_length() const { return unroll_length_; }

  // Allocates all that `num_envs` envs in groups of up to `largest_group` can need.
  void provide_for(size_t num_envs, size_t largest_group);

  // An empty column for an env to fill, and the way back for an unfinished one.
  std::unique_ptr<Column> acquire();
  void release(std::unique_ptr<Column> column);

  // Claims room to finish `count` columns. This is the back-pressure: it fails
  // while the queue is at its limit. A group's envs must go on together, so a
  // claim that succeeds may pass the limit.
  bool reserve(size_t count);
  void finish(std::unique_ptr<Column> column);

  // Woken when columns leave the queue, so that reserve() is worth another try.
  Waker& room() { return room_; }

  // Writes the `batch_size` columns that finished first, after dropping those
  // begun before `min_version`. Blocks until finish() has brought enough; returns
  // nothing after `timeout` or close().
  std::optional<RolloutSummary> take(const RolloutArrays& arrays, int64_t min_version,
                                     std::chrono::duration<double> timeout);

  void close();

 private:
  using Columns = std::vector<std::unique_ptr<Column>>;

  void check(const RolloutArrays& arrays) const;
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

  std::mutex mutex_;  // Guards all that follows.
  std::condition_variable changed_;
  Columns free_;
  std::deque<std::unique_ptr<Column>> finished_;
  size_t allocated_ = 0;
  size_t claimed_ = 0;  // Reserved, finished, or being copied out.
  size_t dropped_ = 0;
  bool closed_ = false;
};

}  // namespace torchbeast
