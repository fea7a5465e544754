#include "pool/rollout_store.h"

#include <algorithm>
#include <iterator>
#include <limits>
#include <stdexcept>
#include <utility>

namespace torchbeast {

RolloutStore::RolloutStore(RowLayout layout, size_t unroll_length, size_t batch_size,
                           size_t queue_limit)
    : layout_(std::move(layout)),
      unroll_length_(unroll_length),
      batch_size_(batch_size),
      queue_limit_(queue_limit),
      decision_fields_(layout_.action),
      transition_fields_{layout_.terminated, layout_.valid} {
  if (unroll_length == 0 || batch_size == 0 || queue_limit < batch_size) {
    throw std::invalid_argument("need unroll_length >= 1 and queue_limit >= batch_size >= 1");
  }
  decision_fields_.push_back(layout_.log_prob);
  decision_fields_.push_back(layout_.policy_version);
}

void RolloutStore::provide_for(size_t num_envs, size_t largest_group) {
  const std::scoped_lock lock(mutex_);
  for (; allocated_ < num_envs + queue_limit_ + largest_group - 1; ++allocated_) {
    auto column = std::make_unique<Column>();
    column->rows.resize((unroll_length_ + 1) * layout_.row_size);
    column->state.resize(layout_.state_size);
    free_.push_back(std::move(column));
  }
}

std::unique_ptr<Column> RolloutStore::acquire() {
  const std::scoped_lock lock(mutex_);
  if (free_.empty()) throw std::logic_error("a column was needed that was not reserved");
  auto column = std::move(free_.back());
  free_.pop_back();
  column->tally = {};
  return column;
}

void RolloutStore::release(std::unique_ptr<Column> column) {
  const std::scoped_lock lock(mutex_);
  free_.push_back(std::move(column));
}

bool RolloutStore::reserve(size_t count) {
  const std::scoped_lock lock(mutex_);
  if (count > 0 && claimed_ >= queue_limit_) return false;
  claimed_ += count;
  return true;
}

void RolloutStore::finish(std::unique_ptr<Column> column) {
  const std::scoped_lock lock(mutex_);
  finished_.push_back(std::move(column));
  if (finished_.size() >= batch_size_) changed_.notify_one();
}

std::optional<RolloutSummary> RolloutStore::take(const RolloutArrays& arrays, int64_t min_version,
                                                 std::chrono::duration<double> timeout) {
  check(arrays);
  std::unique_lock lock(mutex_);
  const auto is_ready = [&] {
    drop_older_than(min_version);
    return closed_ || finished_.size() >= batch_size_;
  };
  // A wait of no time would still sleep for the kernel's timer slack.
  const bool ready = timeout.count() > 0 ? changed_.wait_for(lock, timeout, is_ready) : is_ready();
  if (!ready || closed_) return std::nullopt;
  const auto end = finished_.begin() + static_cast<std::ptrdiff_t>(batch_size_);
  Columns columns(std::make_move_iterator(finished_.begin()), std::make_move_iterator(end));
  finished_.erase(finished_.begin(), end);

  lock.unlock();
  write(columns, arrays);
  RolloutSummary summary = summarise(columns);
  lock.lock();

  std::move(columns.begin(), columns.end(), std::back_inserter(free_));
  claimed_ -= batch_size_;
  if (claimed_ < queue_limit_) room_.wake();
  summary.queued_columns = finished_.size();
  summary.dropped_columns = std::exchange(dropped_, 0);
  return summary;
}

void RolloutStore::close() {
  const std::scoped_lock lock(mutex_);
  closed_ = true;
  changed_.notify_all();
}

void RolloutStore::check(const RolloutArrays& arrays) const {
  const size_t steps = unroll_length_ * batch_size_;
  check_arrays(layout_.step, arrays.steps, steps + batch_size_);
  check_arrays(layout_.extras, arrays.extras, steps + batch_size_);
  check_arrays(decision_fields_, arrays.decisions, steps);
  check_arrays(transition_fields_, arrays.transitions, steps);
  check_arrays(layout_.state, arrays.state, batch_size_);
  check_arrays({{0, sizeof(int64_t)}}, {arrays.env_id}, batch_size_);
}

void RolloutStore::drop_older_than(int64_t min_version) {
  if (min_version <= 0) return;
  const auto stale =
      std::stable_partition(finished_.begin(), finished_.end(),
                            [&](const auto& column) { return version(*column, 0) >= min_version; });
  const auto count = static_cast<size_t>(finished_.end() - stale);
  if (count == 0) return;
  std::move(stale, finished_.end(), std::back_inserter(free_));
  finished_.erase(stale, finished_.end());
  claimed_ -= count;
  dropped_ += count;
  room_.wake();
}

int64_t RolloutStore::version(const Column& column, size_t row) const {
  return load<int64_t>(&column.rows[(row * layout_.row_size) + layout_.policy_version.offset]);
}

void RolloutStore::write(const Columns& columns, const RolloutArrays& arrays) const {
  for (size_t b = 0; b < batch_size_; ++b) {
    const Column& column = *columns[b];
    for (size_t t = 0; t <= unroll_length_; ++t) {
      const char* row = &column.rows[t * layout_.row_size];
      const size_t cell = (t * batch_size_) + b;
      unpack(layout_.step, row, arrays.steps.data(), cell);
      unpack(layout_.extras, row, arrays.extras.data(), cell);
      if (t < unroll_length_) unpack(decision_fields_, row, arrays.decisions.data(), cell);
      if (t > 0) unpack(transition_fields_, row, arrays.transitions.data(), cell - batch_size_);
    }
    unpack(layout_.state, column.state.data(), arrays.state.data(), b);
    store(arrays.env_id.data + (b * sizeof(int64_t)), column.env_id);
  }
}

RolloutSummary RolloutStore::summarise(const Columns& columns) const {
  RolloutSummary summary;
  summary.oldest_version = std::numeric_limits<int64_t>::max();
  int64_t version_sum = 0;
  Tally& total = summary.tally;
  for (size_t b = 0; b < columns.size(); ++b) {
    const auto& column = columns[b];
    const Tally& part = column->tally;
    total.valid_steps += part.valid_steps;
    total.episode_step_sum += part.episode_step_sum;
    total.lost_episodes += part.lost_episodes;
    for (const Episode& episode : part.episodes) total.episodes.emplace_back(episode).column = b;
    summary.oldest_version = std::min(summary.oldest_version, version(*column, 0));
    for (size_t t = 0; t < unroll_length_; ++t) version_sum += version(*column, t);
  }
  summary.mean_version =
      static_cast<double>(version_sum) / static_cast<double>(unroll_length_ * batch_size_);
  return summary;
}

}  // namespace torchbeast
