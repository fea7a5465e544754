#include "pool/env_group.h"

#include <algorithm>
#include <utility>

namespace torchbeast {

EnvGroup::EnvGroup(GroupOptions group_options, const Policy& policy,
                   std::vector<ColumnWriter*> writers, Notices& notices)
    : Group(std::move(group_options), notices),
      layout_(policy.store->layout()),
      batch_(policy.batch),
      writers_(std::move(writers)),
      format_(size(), layout_.observation, options().frame_stacks),
      history_(format_) {
  for (const Field& field : layout_.action) actions_.append(padded(size() * field.size), '\0');
}

const Replacements& EnvGroup::decode(ConstBytes reply) {
  reply_.decode(reply, format_);
  check_resets();
  history_.complete(reply_);
  return reply_.replacements;
}

void EnvGroup::check_resets() const {
  const auto& finals = reply_.final_observations.envs;
  for (size_t env = 0; env < size(); ++env) {
    if (writers_[env]->in_episode()) continue;
    if (reply_.first[env] == 0 || std::binary_search(finals.begin(), finals.end(), env)) {
      refuse_missing_reset(env);
    }
  }
}

size_t EnvGroup::waiting_rows() const {
  return owes_resets_ ? reply_.final_observations.envs.size() : size();
}

size_t EnvGroup::env_of_row(size_t row) const {
  return owes_resets_ ? reply_.final_observations.envs[row] : row;
}

void EnvGroup::add_demands(std::vector<Demand>& demands) const {
  size_t finishing = 0;
  for (size_t row = 0; row < waiting_rows(); ++row) {
    if (writers_[env_of_row(row)]->next_row_finishes()) ++finishing;
  }
  demands[0].rows += waiting_rows();
  demands[0].finishing += finishing;
}

void EnvGroup::begin_rows(std::vector<size_t>& counts) {
  start_ = std::exchange(counts[0], counts[0] + waiting_rows());
  const Event& finals = reply_.final_observations;
  if (owes_resets_) {
    for (size_t row = 0; row < finals.envs.size(); ++row) {
      Arrival reset{reply_.observation.data(), finals.envs[row]};
      reset.first = true;
      writers_[finals.envs[row]]->begin_row(reset, batch_, start_ + row);
    }
    return;
  }
  size_t next_final = 0;
  for (size_t env = 0; env < size(); ++env) {
    Arrival arrival = arrival_at(reply_, env);
    if (next_final < finals.envs.size() && finals.envs[next_final] == env) {
      arrival.observation = finals.arrays.data();
      arrival.position = next_final++;
      arrival.first = false;
    }
    writers_[env]->begin_row(arrival, batch_, start_ + env);
  }
  for (size_t position = 0; position < reply_.episodes.envs.size(); ++position) {
    writers_[reply_.episodes.envs[position]]->add_episode(episode_at(reply_.episodes, position));
  }
}

void EnvGroup::end_rows(const std::vector<int64_t>& policy_versions) {
  for (size_t row = 0; row < waiting_rows(); ++row) {
    writers_[env_of_row(row)]->end_row(batch_, start_ + row, policy_versions[0]);
  }
  owes_resets_ = !owes_resets_ && !reply_.final_observations.envs.empty();
  if (!owes_resets_) send_actions();
}

void EnvGroup::send_actions() {
  char* array = actions_.data();
  for (const auto [offset, value_size] : layout_.action) {
    for (size_t env = 0; env < size(); ++env) {
      copy_leaf(array + (env * value_size), writers_[env]->last_row() + offset, value_size);
    }
    array += padded(size() * value_size);
  }
  send(actions_);
}

}  // namespace torchbeast
