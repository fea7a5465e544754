// A group whose server is the test itself, and an agent that echoes what it sees.
#pragma once

#include <poll.h>

#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "links/bridge_link.h"
#include "pool/actor_pool.h"
#include "pool/rollout_store.h"

namespace torchbeast::testing {

using Ints = std::vector<int64_t>;
using Flags = std::vector<uint8_t>;

constexpr std::chrono::seconds kGenerous{30};
constexpr std::chrono::seconds kNoWait{0};

inline bool is_readable(int descriptor) {
  pollfd wait{descriptor, POLLIN, 0};
  return poll(&wait, 1, 0) == 1;
}

template <typename T>
std::string on_wire(const std::vector<T>& values) {
  std::string bytes(reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T));
  bytes.resize(padded(bytes.size()));
  return bytes;
}

// One letter an env: f first, t terminated, c cut (truncated), T and C those with first, . none.
// Each env's observation is one int64, and its reward is that over ten.
inline std::string block(const std::string& kinds, const Ints& observation) {
  std::vector<float> reward;
  Flags first, terminated, truncated;
  for (size_t env = 0; env < kinds.size(); ++env) {
    const char kind = kinds[env];
    reward.push_back(static_cast<float>(observation[env]) / 10);
    first.push_back(kind == 'f' || kind == 'T' || kind == 'C');
    terminated.push_back(kind == 't' || kind == 'T');
    truncated.push_back(kind == 'c' || kind == 'C');
  }
  return on_wire(reward) + on_wire(first) + on_wire(terminated) + on_wire(truncated) +
         on_wire(observation);
}

inline std::string event(uint32_t kind, const std::vector<uint32_t>& envs) {
  return on_wire<uint32_t>({kind, static_cast<uint32_t>(envs.size())}) + on_wire(envs);
}

template <typename T>
MutableBytes bytes_of(std::vector<T>& values) {
  return {reinterpret_cast<char*>(values.data()), values.size() * sizeof(T)};
}

struct Steps {
  explicit Steps(size_t count)
      : observation(count, -1), last_action(count, -1), reward(count, -1), first(count, 9) {}
  std::vector<MutableBytes> arrays() {
    return {bytes_of(observation), bytes_of(last_action), bytes_of(reward), bytes_of(first)};
  }
  Ints observation, last_action;
  std::vector<float> reward;
  Flags first;
};

// Filled with poison, so that a cell that the store leaves unwritten shows.
struct Rollout {
  Rollout(size_t length, size_t width)
      : steps((length + 1) * width),
        action(length * width, -1),
        version(length * width, -1),
        state(width, -1),
        env_id(width, -1),
        log_prob(length * width, 9),
        terminated(length * width, 9),
        valid(length * width, 9) {}
  RolloutArrays arrays() {
    return {steps.arrays(),
            {},
            {bytes_of(action), bytes_of(log_prob), bytes_of(version)},
            {bytes_of(terminated), bytes_of(valid)},
            {bytes_of(state)},
            bytes_of(env_id)};
  }
  Steps steps;
  Ints action, version, state, env_id;
  std::vector<float> log_prob;
  Flags terminated, valid;
  RolloutSummary summary;
};

// Its agent acts observation + 100, and its state counts the rows that it has seen.
class Rig {
 public:
  Rig(size_t length, size_t width, size_t capacity = 8)
      : length_(length),
        width_(width),
        steps_(capacity),
        state_(capacity),
        action_(capacity),
        next_state_(capacity),
        log_prob_(capacity),
        store_(
            std::make_shared<RolloutStore>(RowLayout({{8}, {8}, {}, {8}}), length, width, width)),
        pool_(Policies{{store_,
                        {capacity,
                         steps_.arrays(),
                         {bytes_of(state_)},
                         {bytes_of(action_), bytes_of(log_prob_)},
                         {bytes_of(next_state_)},
                         {}},
                        {}}}) {}

  ActorPool& pool() { return pool_; }

  // The group has the id of its first env.
  std::shared_ptr<BridgeLink> join(const Ints& env_ids, double timeout = 30,
                                   const std::vector<FrameStack>& stacks = {}) {
    auto link = std::make_shared<BridgeLink>();
    pool_.add_group({env_ids[0], link, env_ids, on_wire(Ints(env_ids.size())), timeout, stacks});
    return link;
  }

  // Answers one batch, and returns the observations in it.
  Ints act(int64_t version = 0, double timeout = 30) {
    const size_t count = pool_.next_batch(timeout).value_or(0);
    Ints seen;
    for (size_t row = 0; row < count; ++row) {
      seen.push_back(steps_.observation[row]);
      action_[row] = static_cast<int64_t>(static_cast<uint64_t>(seen.back()) + 100);
      next_state_[row] = state_[row] + 1;
    }
    pool_.answer({version});
    return seen;
  }

  // One reply, and the batches until its actions are sent. Returns those.
  std::string step(BridgeLink& link, const std::string& reply, int batches = 1,
                   int64_t version = 0) {
    link.reply(reply);
    while (batches-- > 0) act(version);
    return link.next_actions().value_or("closed");
  }

  std::optional<Rollout> take(std::chrono::seconds timeout = kNoWait, int64_t min_version = 0) {
    const auto seconds = static_cast<double>(timeout.count());
    if (!wait_for_rollout({store_}, {min_version}, seconds)) return std::nullopt;
    Rollout rollout(length_, width_);
    rollout.summary = store_->take(rollout.arrays());
    return rollout;
  }

 private:
  size_t length_, width_;
  Steps steps_;
  Ints state_, action_, next_state_;
  std::vector<float> log_prob_;
  std::shared_ptr<RolloutStore> store_;
  ActorPool pool_;
};

}  // namespace torchbeast::testing
