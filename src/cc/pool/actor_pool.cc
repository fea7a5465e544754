#include "pool/actor_pool.h"

#include <poll.h>

#include <algorithm>
#include <cerrno>
#include <cmath>
#include <numeric>
#include <stdexcept>
#include <system_error>
#include <thread>
#include <utility>

#include "pool/env_group.h"

namespace torchbeast {
namespace {

// Keeps an infinite timeout within what poll() takes.
constexpr double kLongestPollSeconds = 3600;
// A look at the links takes time for each group, so a large fleet's replies are gathered for this
// long a group. With few, the pause would be shorter than the kernel's timer slack.
constexpr auto kPausePerGroup = std::chrono::microseconds(5);
constexpr size_t kGroupsWorthAPause = 32;

bool have_same_sizes(const Fields& ones, const Fields& others) {
  return std::equal(ones.begin(), ones.end(), others.begin(), others.end(),
                    [](const Field& one, const Field& other) { return one.size == other.size; });
}

std::vector<const RowLayout*> layouts_of_players(const Policies& policies) {
  std::vector<const RowLayout*> layouts;
  for (const Policy& policy : policies) {
    const RowLayout& own = policy.store->layout();
    for (const size_t player : policy.players) {
      layouts.resize(std::max(layouts.size(), player + 1));
      if (layouts[player] == nullptr) layouts[player] = &own;
      if (own.observation.empty() || own.observation.back().size != sizeof(int64_t) ||
          !have_same_sizes(own.observation, layouts[player]->observation) ||
          !have_same_sizes(own.action, layouts[player]->action)) {
        throw std::invalid_argument("a policy's leaves are not those of its player");
      }
    }
  }
  if (layouts.empty() ? policies.size() != 1
                      : std::count(layouts.begin(), layouts.end(), nullptr) > 0) {
    throw std::invalid_argument("need one policy, or one for every player");
  }
  return layouts;
}

size_t seats_of(const Policy& policy) { return std::max<size_t>(1, policy.players.size()); }

}  // namespace

ActorPool::ActorPool(Policies policies, bool lockstep)
    : policies_(std::move(policies)),
      layouts_of_players_(layouts_of_players(policies_)),
      lockstep_(lockstep),
      writers_(policies_.size()),
      counts_(policies_.size()) {
  for (const auto& [store, batch, players] : policies_) {
    const RowLayout& layout = store->layout();
    check_arrays(layout.step, batch.steps, batch.capacity);
    check_arrays(layout.state, batch.state, batch.capacity);
    check_arrays(layout.answer, batch.answers, batch.capacity);
    check_arrays(layout.state, batch.next_state, batch.capacity);
    check_arrays(Fields(batch.env_id.size(), {0, sizeof(int64_t)}), batch.env_id, batch.capacity);
  }
}

void ActorPool::add_group(GroupOptions options) {
  const size_t size = options.env_ids.size();
  size_t state_size = 0;
  for (const Policy& policy : policies_) {
    if (!options.link || size == 0 || size * seats_of(policy) > policy.batch.capacity) {
      throw std::invalid_argument("a group needs a link, and from 1 env to a whole batch");
    }
    state_size += policy.store->layout().state_size;
  }
  if (options.initial_state.size() != size * state_size) {
    throw std::invalid_argument("a group needs one initial state for each env");
  }
  // Here, bad stacks throw on the caller's thread.
  const ReplyFormat format(size, policies_[0].store->layout().observation, options.frame_stacks);
  const std::scoped_lock lock(mutex_);
  requests_.push_back(std::move(options));
  requested_.wake();
}

void ActorPool::set_lineups(std::vector<Lineup> lineups) {
  const auto is_playable = [&](const Lineup& lineup) {
    if (lineup.policies.size() != layouts_of_players_.size()) return false;
    for (size_t player = 0; player < lineup.policies.size(); ++player) {
      const std::vector<size_t>& own = policies_.at(lineup.policies[player]).players;
      if (std::find(own.begin(), own.end(), player) == own.end()) return false;
    }
    return true;
  };
  if (lineups.empty() || !std::all_of(lineups.begin(), lineups.end(), is_playable)) {
    throw std::invalid_argument("a lineup gives each player a policy that may play it");
  }
  matchmaker_.set_lineups(std::move(lineups));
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
  for (const Policy& policy : policies_) policy.store->close();
  const std::scoped_lock lock(mutex_);
  closed_ = true;
  requested_.wake();
}

std::optional<size_t> ActorPool::next_batch(double timeout_seconds) {
  if (!in_batch_.empty()) throw std::logic_error("the last batch has not been answered");
  const Clock::time_point start = Clock::now();
  for (double left = ready_.empty() ? timeout_seconds : 0; apply_requests();) {
    receive_replies(std::clamp(left, 0.0, kLongestPollSeconds));
    fill_batch();
    const size_t rows = std::accumulate(counts_.begin(), counts_.end(), size_t{0});
    // In these groups every player waits, so no policy needs to be asked.
    if (rows == 0) answer(std::vector<int64_t>(policies_.size()));
    left = timeout_seconds - std::chrono::duration<double>(Clock::now() - start).count();
    if (rows > 0 || left <= 0) return rows;
  }
  return std::nullopt;
}

void ActorPool::answer(const std::vector<int64_t>& policy_versions) {
  if (policy_versions.size() != policies_.size()) {
    throw std::invalid_argument("need a version for each policy");
  }
  std::fill(counts_.begin(), counts_.end(), 0);
  for (Group* group : std::exchange(in_batch_, {})) {
    group->end_rows(policy_versions);
    if (!group->awaits_reply()) ready_.push_back(group);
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
  GameGroup::Writers writers = writers_for(options);
  if (layouts_of_players_.empty()) {
    groups_.push_back(
        std::make_unique<EnvGroup>(std::move(options), policies_[0], std::move(writers), notices_));
  } else {
    groups_.push_back(std::make_unique<GameGroup>(std::move(options), policies_,
                                                  layouts_of_players_, std::move(writers),
                                                  matchmaker_, notices_));
  }
}

GameGroup::Writers ActorPool::writers_for(const GroupOptions& options) {
  const std::vector<int64_t>& env_ids = options.env_ids;
  size_t largest = env_ids.size();
  for (const auto& group : groups_) largest = std::max(largest, group->size());
  const size_t num_players = std::max<size_t>(1, layouts_of_players_.size());
  GameGroup::Writers writers(policies_.size() * num_players * env_ids.size());
  ConstBytes states(options.initial_state);
  for (size_t at = 0; at < policies_.size(); ++at) {
    const Policy& policy = policies_[at];
    const auto players = policy.players.empty() ? std::vector<size_t>{0} : policy.players;
    size_t num_seats = writers_[at].size();
    for (const int64_t env_id : env_ids) {
      num_seats += players.size() * (1 - writers_[at].count({env_id, players[0]}));
    }
    policy.store->provide_for(num_seats, largest * players.size());

    const size_t state_size = policy.store->layout().state_size;
    for (size_t env = 0; env < env_ids.size(); ++env, states.remove_prefix(state_size)) {
      for (const size_t player : players) {
        const auto [entry, is_new] = writers_[at].try_emplace(
            {env_ids[env], player}, *policy.store, env_ids[env], states.substr(0, state_size));
        entry->second.cut_episode();
        writers[(((at * num_players) + player) * env_ids.size()) + env] = &entry->second;
      }
    }
  }
  return writers;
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
  for (const Policy& policy : policies_) {
    waits.push_back({policy.store->room().descriptor(), POLLIN, 0});
  }

  const int milliseconds = static_cast<int>(std::ceil(seconds * 1000));
  if (poll(waits.data(), waits.size(), milliseconds) < 0 && errno != EINTR) {
    throw std::system_error(errno, std::generic_category(), "poll");
  }
  if (waits[awaited.size()].revents != 0) requested_.clear();
  for (size_t at = 0; at < policies_.size(); ++at) {
    if (waits[awaited.size() + 1 + at].revents != 0) policies_[at].store->room().clear();
  }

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
    if (!has_room_for(*group)) {
      ++next;
      continue;
    }
    next = ready_.erase(next);
    for (size_t at = 0; at < policies_.size(); ++at) {
      if (demands_[at].finishing > 0) policies_[at].store->reserve(demands_[at].finishing);
    }
    group->begin_rows(counts_);
    in_batch_.push_back(group);
  }
}

bool ActorPool::has_room_for(const Group& group) {
  demands_.assign(policies_.size(), {});
  group.add_demands(demands_);
  for (size_t at = 0; at < policies_.size(); ++at) {
    if (counts_[at] + demands_[at].rows > policies_[at].batch.capacity) return false;
    if (demands_[at].finishing > 0 && !policies_[at].store->has_room()) return false;
  }
  return true;
}

void ActorPool::erase(const Group* group) {
  ready_.erase(std::remove(ready_.begin(), ready_.end(), group), ready_.end());
  groups_.erase(std::find_if(groups_.begin(), groups_.end(),
                             [&](const auto& owned) { return owned.get() == group; }));
}

}  // namespace torchbeast
