#include "pool/column_writer.h"

#include <cstring>
#include <utility>

namespace torchbeast {

ColumnWriter::ColumnWriter(RolloutStore& store, int64_t env_id, ConstBytes initial_state)
    : store_(store),
      env_id_(env_id),
      state_(initial_state.begin(), initial_state.end()),
      column_(new_column()) {}

ColumnWriter::~ColumnWriter() {
  if (column_) store_.release(std::move(column_));
}

void ColumnWriter::begin_row(const Arrival& arrival, const BatchArrays& batch, size_t index) {
  // A step into a `first` row is real only as an end with no final observation.
  const bool valid = in_episode_ && (!arrival.first || arrival.terminated);
  if (owes_end_ && !valid) column_->tally.lost_episodes += 1;
  owes_end_ = in_episode_ = arrival.first || (!arrival.terminated && !arrival.truncated);

  const RowLayout& layout = store_.layout();
  char* target = row(row_);
  for (size_t leaf = 0; leaf < layout.observation.size(); ++leaf) {
    const auto [offset, size] = layout.observation[leaf];
    copy_leaf(target + offset, arrival.observation[leaf] + (arrival.position * size), size);
  }
  for (size_t leaf = 0; leaf < layout.action.size(); ++leaf) {
    const auto [offset, size] = layout.last_action[leaf];
    if (valid) {
      copy_leaf(target + offset, last_row() + layout.action[leaf].offset, size);
    } else {
      std::memset(target + offset, 0, size);
    }
  }
  store(target + layout.reward.offset, valid ? arrival.reward : 0.0F);
  store(target + layout.first.offset, arrival.first);
  store(target + layout.terminated.offset, valid && arrival.terminated);
  store(target + layout.valid.offset, valid);

  if (valid) {
    column_->tally.valid_steps += 1;
    column_->tally.episode_step_sum += ++episode_step_;
  }
  if (arrival.first) episode_step_ = 0;

  unpack(layout.step, target, batch.steps.data(), index);
  unpack(layout.state, state_.data(), batch.state.data(), index);
  for (const MutableBytes& array : batch.env_id) {
    store(array.data + (index * sizeof(int64_t)), env_id_);
  }
}

void ColumnWriter::end_row(const BatchArrays& batch, size_t index, int64_t policy_version) {
  const RowLayout& layout = store_.layout();
  char* target = row(row_);
  pack(layout.answer, target, batch.answers.data(), index);
  store(target + layout.policy_version.offset, policy_version);
  if (next_row_finishes()) {
    auto finished = std::exchange(column_, new_column());
    row_ = 0;
    std::memcpy(row(0), target, layout.row_size);
    store_.finish(std::move(finished));
  }
  ++row_;
  pack(layout.state, state_.data(), batch.next_state.data(), index);
}

std::unique_ptr<Column> ColumnWriter::new_column() {
  auto column = store_.acquire();
  column->env_id = env_id_;
  column->state = state_;
  return column;
}

}  // namespace torchbeast
