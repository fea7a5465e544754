#include "pool/rollout_store.h"

#include <poll.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <cmath>
#include <iterator>
#include <limits>
#include <stdexcept>
#include <system_error>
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
  if (unroll_length == 0 || queue_limit == 0 || queue_limit < batch_size) {
    throw std::invalid_argument("need unroll_length >= 1, and queue_limit >= batch_size and 1");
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

bool RolloutStore::has_room() {
  const std::scoped_lock lock(mutex_);
  return claimed_ < queue_limit_;
}

void RolloutStore::reserve(size_t count) {
  const std::scoped_lock lock(mutex_);
  if (batch_size_ > 0) claimed_ += count;
}

void RolloutStore::finish(std::unique_ptr<Column> column) {
  if (batch_size_ == 0) {
    release(std::move(column));
    return;
  }
  const std::scoped_lock lock(mutex_);
  finished_.push_back(std::move(column));
  if (finished_.size() == batch_size_) filled_.wake();
}

std::optional<size_t> RolloutStore::count(int64_t min_version) {
  const std::scoped_lock lock(mutex_);
  if (closed_) return std::nullopt;
  drop_older_than(min_version);
  return finished_.size();
}

RolloutSummary RolloutStore::take(const RolloutArrays& arrays) {
  const size_t width = arrays.env_id.size / sizeof(int64_t);
  check(arrays, width);
  std::unique_lock lock(mutex_);
  if (width == 0 || width > finished_.size()) {
    throw std::invalid_argument("a rollout takes from one column to all that have finished");
  }
  const auto end = finished_.begin() + static_cast<std::ptrdiff_t>(width);
  Columns columns(std::make_move_iterator(finished_.begin()), std::make_move_iterator(end));
  finished_.erase(finished_.begin(), end);

  lock.unlock();
  write(columns, arrays);
  RolloutSummary summary = summarise(columns);
  lock.lock();

  std::move(columns.begin(), columns.end(), std::back_inserter(free_));
  claimed_ -= width;
  if (claimed_ < queue_limit_) room_.wake();
  summary.queued_columns = finished_.size();
  summary.dropped_columns = std::exchange(dropped_, 0);
  return summary;
}

void RolloutStore::close() {
  const std::scoped_lock lock(mutex_);
  closed_ = true;
  filled_.wake();
}

void RolloutStore::check(const RolloutArrays& arrays, size_t width) const {
  const size_t steps = unroll_length_ * width;
  check_arrays(layout_.step, arrays.steps, steps + width);
  check_arrays(layout_.extras, arrays.extras, steps + width);
  check_arrays(decision_fields_, arrays.decisions, steps);
  check_arrays(transition_fields_, arrays.transitions, steps);
  check_arrays(layout_.state, arrays.state, width);
  check_arrays({{0, sizeof(int64_t)}}, {arrays.env_id}, width);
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
  const size_t width = columns.size();
  for (size_t b = 0; b < width; ++b) {
    const Column& column = *columns[b];
    for (size_t t = 0; t <= unroll_length_; ++t) {
      const char* row = &column.rows[t * layout_.row_size];
      const size_t cell = (t * width) + b;
      unpack(layout_.step, row, arrays.steps.data(), cell);
      unpack(layout_.extras, row, arrays.extras.data(), cell);
      if (t < unroll_length_) unpack(decision_fields_, row, arrays.decisions.data(), cell);
      if (t > 0) unpack(transition_fields_, row, arrays.transitions.data(), cell - width);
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
      static_cast<double>(version_sum) / static_cast<double>(unroll_length_ * columns.size());
  return summary;
}

std::optional<std::vector<size_t>> wait_for_rollout(
    const std::vector<std::shared_ptr<RolloutStore>>& stores,
    const std::vector<int64_t>& min_versions, double timeout_seconds) {
  using Seconds = std::chrono::duration<double>;
  const auto deadline = std::chrono::steady_clock::now() + Seconds(timeout_seconds);
  std::vector<size_t> counts(stores.size());
  std::vector<pollfd> waits(stores.size());
  while (true) {
    bool is_any_whole = false;
    for (size_t at = 0; at < stores.size(); ++at) {
      if (waits[at].revents != 0) stores[at]->filled().clear();
      waits[at] = {stores[at]->filled().descriptor(), POLLIN, 0};
      const std::optional<size_t> count = stores[at]->count(min_versions.at(at));
      if (!count) return std::nullopt;
      counts[at] = *count;
      is_any_whole = is_any_whole || *count >= stores[at]->batch_size();
    }
    if (is_any_whole) return counts;
    const double left = Seconds(deadline - std::chrono::steady_clock::now()).count();
    if (left <= 0) return std::nullopt;
    const int milliseconds = static_cast<int>(std::ceil(std::min(left, 3600.0) * 1000));
    if (poll(waits.data(), waits.size(), milliseconds) < 0 && errno != EINTR) {
      throw std::system_error(errno, std::generic_category(), "poll");
    }
  }
}

}  // namespace torchbeast
