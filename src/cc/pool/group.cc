#include "pool/group.h"

#include <utility>

namespace torchbeast {

Group::Group(GroupOptions options, Notices& notices)
    : options_(std::move(options)), notices_(notices), built_at_(size()) {}

double Group::seconds_left(Clock::time_point now) const {
  return options_.timeout_seconds - std::chrono::duration<double>(now - sent_at_).count();
}

bool Group::receive(Clock::time_point now) {
  if (const auto bytes = options_.link->receive()) {
    report_reply(decode(*bytes));
    awaits_reply_ = false;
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

void Group::report_reply(const Replacements& replacements) {
  if (std::exchange(is_overdue_, false)) post(Notice::Kind::kAnswered);
  if (++steps_ == kStepsOfProgress) post(Notice::Kind::kProgressed);
  for (size_t position = 0; position < replacements.envs.size(); ++position) {
    const uint32_t env = replacements.envs[position];
    Notice notice{Notice::Kind::kReplaced, id(), std::string(replacements.reasons[position])};
    notice.env_id = options_.env_ids[env];
    notice.had_progressed = steps_ - std::exchange(built_at_[env], steps_) > kStepsOfProgress;
    notices_.post(std::move(notice));
  }
}

void Group::refuse_missing_reset(size_t env) const {
  throw LinkError("env " + std::to_string(options_.env_ids[env]) + " went on without a reset");
}

void Group::set_env_options(const std::string& env_options) {
  if (!options_.env_options || options_.env_options == env_options) return;
  options_.env_options = env_options;
  owes_env_options_ = true;
}

void Group::send(const std::string& actions) {
  if (std::exchange(owes_env_options_, false)) {
    options_.link->send(actions + options_event(options_.env_options.value_or("")));
  } else {
    options_.link->send(actions);
  }
  awaits_reply_ = true;
  sent_at_ = Clock::now();
}

}  // namespace torchbeast
