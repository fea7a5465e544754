#include "pool/group.h"

#include <algorithm>
#include <utility>

namespace torchbeast {

Group::Group(GroupOptions options, const RowLayout& layout, std::vector<ColumnWriter*> writers,
             Notices& notices)
    : options_(std::move(options)),
      layout_(layout),
      writers_(std::move(writers)),
      notices_(notices),
      format_(size(), layout.observation, options_.frame_stacks),
      history_(format_),
      built_at_(size()) {
  for (ColumnWriter* writer : writers_) writer->cut_episode();
  for (const Field& field : layout_.action) actions_.append(padded(size() * field.size), '\0');
}

double Group::seconds_left(Clock::time_point now) const {
  return options_.timeout_seconds - std::chrono::duration<double>(now - sent_at_).count();
}

bool Group::receive(Clock::time_point now) {
  if (const auto bytes = options_.link->receive()) {
    reply_.decode(*bytes, format_);
    check_resets();
    history_.complete(reply_);
    report_reply();
    stage_ = Stage::kAllEnvs;
    return true;
  }
  if (seconds_left(now) <= 0) {
    is_overdue_ = true;
    sent_at_ = now;
    post(Notice::Kind::kOverdue);
  }
  return false;
}

void Group::post(Notice::Kind kind) { notices_.post({kind, id(), ""}); }

void Group::report_reply() {
  if (std::exchange(is_overdue_, false)) post(Notice::Kind::kAnswered);
  if (++steps_ == kStepsOfProgress) post(Notice::Kind::kProgressed);
  for (size_t position = 0; position < reply_.reasons.size(); ++position) {
    const uint32_t env = reply_.replacements.envs[position];
    Notice notice{Notice::Kind::kReplaced, id(), std::string(reply_.reasons[position])};
    notice.env_id = options_.env_ids[env];
    notice.had_progressed = steps_ - std::exchange(built_at_[env], steps_) > kStepsOfProgress;
    notices_.post(std::move(notice));
  }
}

void Group::check_resets() const {
  const auto& finals = reply_.final_observations.envs;
  for (size_t env = 0; env < size(); ++env) {
    if (writers_[env]->in_episode()) continue;
    if (reply_.first[env] == 0 || std::binary_search(finals.begin(), finals.end(), env)) {
      throw LinkError("env " + std::to_string(options_.env_ids[env]) + " went on without a reset");
    }
  }
}

void Group::set_env_options(const std::string& env_options) {
  if (!options_.env_options || options_.env_options == env_options) return;
  options_.env_options = env_options;
  owes_env_options_ = true;
}

size_t Group::waiting_rows() const {
  return stage_ == Stage::kAllEnvs ? size() : reply_.final_observations.envs.size();
}

size_t Group::env_of_row(size_t row) const {
  return stage_ == Stage::kAllEnvs ? row : reply_.final_observations.envs[row];
}

size_t Group::finishing_rows() const {
  size_t count = 0;
  for (size_t row = 0; row < waiting_rows(); ++row) {
    if (writers_[env_of_row(row)]->next_row_finishes()) ++count;
  }
  return count;
}

void Group::begin_rows(const BatchArrays& batch, size_t start) {
  const StepsReply::Event& finals = reply_.final_observations;
  if (stage_ == Stage::kResetsAfterFinals) {
    for (size_t row = 0; row < finals.envs.size(); ++row) {
      Arrival reset{reply_.observation.data(), finals.envs[row]};
      reset.first = true;
      writers_[finals.envs[row]]->begin_row(reset, batch, start + row);
    }
    return;
  }
  size_t next_final = 0;
  for (size_t env = 0; env < size(); ++env) {
    Arrival arrival{reply_.observation.data(), env};
    arrival.reward = load<float>(reply_.reward + (env * sizeof(float)));
    arrival.terminated = reply_.terminated[env] != 0;
    arrival.truncated = reply_.truncated[env] != 0;
    if (next_final < finals.envs.size() && finals.envs[next_final] == env) {
      arrival.observation = finals.arrays.data();
      arrival.position = next_final++;
    } else {
      arrival.first = reply_.first[env] != 0;
    }
    writers_[env]->begin_row(arrival, batch, start + env);
  }
  for (size_t position = 0; position < reply_.episodes.envs.size(); ++position) {
    writers_[reply_.episodes.envs[position]]->add_episode(reply_.episode(position));
  }
}

void Group::end_rows(const BatchArrays& batch, size_t start, int64_t policy_version) {
  for (size_t row = 0; row < waiting_rows(); ++row) {
    writers_[env_of_row(row)]->end_row(batch, start + row, policy_version);
  }
  if (stage_ == Stage::kAllEnvs && !reply_.final_observations.envs.empty()) {
    stage_ = Stage::kResetsAfterFinals;
  } else {
    send_actions();
  }
}

void Group::send_actions() {
  char* array = actions_.data();
  for (const auto [offset, value_size] : layout_.action) {
    for (size_t env = 0; env < size(); ++env) {
      copy_leaf(array + (env * value_size), writers_[env]->last_row() + offset, value_size);
    }
    array += padded(size() * value_size);
  }
  if (std::exchange(owes_env_options_, false)) {
    options_.link->send(actions_ + options_event(options_.env_options.value_or("")));
  } else {
    options_.link->send(actions_);
  }
  stage_ = Stage::kAwaitingReply;
  sent_at_ = Clock::now();
}

}  // namespace torchbeast
