#include "pool/actor_pool.h"

#include <poll.h>

#include <algorithm>
#include <cerrno>
#include <cmath>
#include <stdexcept>
#include <system_error>
#include <thread>
#include <utility>

namespace torchbeast {
namespace {

// Keeps an infinite timeout within what poll() takes.
constexpr double kLongestPollSeconds = 3600;
// A look at the links takes time for each group, so a large fleet's replies are gathered for this
// long a group. With few, the pause would be shorter than the kernel's timer slack.
constexpr auto kPausePerGroup = std::chrono::microseconds(5);
constexpr size_t kGroupsWorthAPause = 32;

}  // namespace

ActorPool::ActorPool(std::shared_ptr<RolloutStore> store, BatchArrays batch, bool lockstep)
    : store_(std::move(store)), batch_(std::move(batch)), lockstep_(lockstep) {
  const RowLayout& layout = store_->layout();
  check_arrays(layout.step, batch_.steps, batch_.capacity);
  check_arrays(layout.state, batch_.state, batch_.capacity);
  check_arrays(layout.answer, batch_.answers, batch_.capacity);
  check_arrays(layout.state, batch_.next_state, batch_.capacity);
}

void ActorPool::add_group(GroupOptions options) {
  const size_t size = options.env_ids.size();
  if (!options.link || size == 0 || size > batch_.capacity) {
    throw std::invalid_argument("a group needs a link, and from 1 env to a whole batch");
  }
  if (options.initial_state.size() != size * store_->layout().state_size) {
    throw std::invalid_argument("a group needs one initial state for each env");
  }
  // Here, bad stacks throw on the caller's thread.
  const ReplyFormat format(size, store_->layout().observation, options.frame_stacks);
  const std::scoped_lock lock(mutex_);
  requests_.push_back(std::move(options));
  requested_.wake();
}

void ActorPool::remove_group(int64_t id) {
  const std::scoped_lock lock(mutex_);
  // While nothing is acting, a server that comes and goes must not pile up links.
  const auto joining = std::find_if(requests_.begin(), requests_.end(),
                                    [&](const GroupOptions& request) { return request.id == id; });
  if (joining == requests_.end()) {
    requests_.emplace_back().id = id;
  } else if (joining->link) {
    joining->link->close();
    requests_.erase(joining);
  }
  requested_.wake();
}

void ActorPool::set_env_options(std::string json) {
  const std::scoped_lock lock(mutex_);
  new_env_options_ = std::move(json);
}

void ActorPool::close() {
  store_->close();
  const std::scoped_lock lock(mutex_);
  closed_ = true;
  requested_.wake();
}

std::optional<size_t> ActorPool::next_batch(double timeout_seconds) {
  if (!shares_.empty()) throw std::logic_error("the last batch has not been answered");
  const Clock::time_point start = Clock::now();
  for (double left = ready_.empty() ? timeout_seconds : 0; apply_requests();) {
    receive_replies(std::clamp(left, 0.0, kLongestPollSeconds));
    fill_batch();
    left = timeout_seconds - std::chrono::duration<double>(Clock::now() - start).count();
    if (batch_rows_ > 0 || left <= 0) return batch_rows_;
  }
  return std::nullopt;
}

void ActorPool::answer(int64_t policy_version) {
  batch_rows_ = 0;
  for (const Share& share : std::exchange(shares_, {})) {
    share.group->end_rows(batch_, share.start, policy_version);
    if (!share.group->awaits_reply()) ready_.push_back(share.group);
  }
}

bool ActorPool::apply_requests() {
  std::unique_lock lock(mutex_);
  if (closed_) return false;
  auto requests = std::exchange(requests_, {});
  auto env_options = std::exchange(new_env_options_, std::nullopt);
  lock.unlock();
  if (requests.empty() && !env_options) return true;

  for (GroupOptions& request : requests) {
    const auto found = std::find_if(groups_.begin(), groups_.end(),
                                    [&](const auto& group) { return group->id() == request.id; });
    if (found != groups_.end()) erase(found->get());
    if (request.link) join(std::move(request));
  }
  if (env_options) env_options_ = std::move(*env_options);
  for (const auto& group : groups_) group->set_env_options(env_options_);
  return true;
}

void ActorPool::join(GroupOptions options) {
  const std::vector<int64_t>& env_ids = options.env_ids;
  size_t num_envs = writers_.size();
  for (const int64_t env_id : env_ids) num_envs += 1 - writers_.count(env_id);
  size_t largest = env_ids.size();
  for (const auto& group : groups_) largest = std::max(largest, group->size());
  store_->provide_for(num_envs, largest);

  const size_t state_size = store_->layout().state_size;
  std::vector<ColumnWriter*> writers;
  for (const int64_t env_id : env_ids) {
    const ConstBytes state =
        ConstBytes(options.initial_state).substr(writers.size() * state_size, state_size);
    writers.push_back(&writers_.try_emplace(env_id, *store_, env_id, state).first->second);
  }
  groups_.push_back(
      std::make_unique<Group>(std::move(options), store_->layout(), std::move(writers), notices_));
}

void ActorPool::receive_replies(double seconds) {
  if (seconds > 0 && groups_.size() >= kGroupsWorthAPause) {
    std::this_thread::sleep_until(looked_at_ + (kPausePerGroup * groups_.size()));
  }
  std::vector<Group*> awaited;
  std::vector<pollfd> waits;
  Clock::time_point now = Clock::now();
  for (const auto& group : groups_) {
    if (!group->awaits_reply()) continue;
    awaited.push_back(group.get());
    waits.push_back({group->descriptor(), POLLIN, 0});
    seconds = std::clamp(group->seconds_left(now), 0.0, seconds);
  }
  waits.push_back({requested_.descriptor(), POLLIN, 0});
  waits.push_back({store_->room().descriptor(), POLLIN, 0});

  const int milliseconds = static_cast<int>(std::ceil(seconds * 1000));
  if (poll(waits.data(), waits.size(), milliseconds) < 0 && errno != EINTR) {
    throw std::system_error(errno, std::generic_category(), "poll");
  }
  if (waits[awaited.size()].revents != 0) requested_.clear();
  if (waits.back().revents != 0) store_->room().clear();

  looked_at_ = now = Clock::now();
  for (size_t index = 0; index < awaited.size(); ++index) {
    Group* group = awaited[index];
    if (waits[index].revents == 0 && group->seconds_left(now) > 0) continue;
    try {
      if (group->receive(now)) ready_.push_back(group);
    } catch (const LinkError& error) {
      notices_.post({Notice::Kind::kEnded, group->id(), error.what(), error.ending()});
      erase(group);
    }
  }
}

void ActorPool::fill_batch() {
  if (lockstep_) {
    if (ready_.size() < groups_.size()) return;
    std::transform(groups_.begin(), groups_.end(), ready_.begin(),
                   [](const auto& group) { return group.get(); });
  }
  for (auto next = ready_.begin(); next != ready_.end();) {
    Group* group = *next;
    const size_t rows = group->waiting_rows();
    if (batch_rows_ + rows > batch_.capacity || !store_->reserve(group->finishing_rows())) {
      ++next;
      continue;
    }
    next = ready_.erase(next);
    group->begin_rows(batch_, batch_rows_);
    shares_.push_back({group, batch_rows_});
    batch_rows_ += rows;
  }
}

void ActorPool::erase(const Group* group) {
  ready_.erase(std::remove(ready_.begin(), ready_.end(), group), ready_.end());
  groups_.erase(std::find_if(groups_.begin(), groups_.end(),
                             [&](const auto& owned) { return owned.get() == group; }));
}

}  // namespace torchbeast
