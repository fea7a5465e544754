#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "pool/column_writer.h"
#include "pool/group.h"
#include "pool/notices.h"
#include "pool/rollout_store.h"
#include "waker.h"

namespace torchbeast {

// Batches the replies of many groups for inference, and sends the answers back.
// It has no thread of its own: the acting thread calls next_batch() and answer()
// in turn, and the learner takes rollouts from the store. The other methods are
// thread-safe and never block.
class ActorPool {
 public:
  // The memory behind `batch` must outlive the pool. In `lockstep`, a batch waits
  // for all groups and holds them in the order that they joined, so that it does
  // not depend on their speeds.
  ActorPool(std::shared_ptr<RolloutStore> store, BatchArrays batch, bool lockstep = false);

  // Both take effect in next_batch(), in order. A group that leaves has its link
  // closed. Its envs' unfinished columns wait for the next group that has those
  // envs, and go on with an invalid step.
  void add_group(GroupOptions options);
  void remove_group(int64_t id);

  // From the next batch on, every group that takes options is sent these.
  void set_env_options(std::string json);

  // A group that fails leaves the pool by itself, and says so here.
  Notices& notices() { return notices_; }

  // Writes the rows of every group that is ready into the batch arrays, and
  // returns how many. Blocks until a group has replied and the store has room
  // for it. Returns 0 after `timeout_seconds`, and nothing after close().
  std::optional<size_t> next_batch(double timeout_seconds);

  // Takes the agent's answers to the last batch.
  void answer(int64_t policy_version);

  // Wakes next_batch() and the store's take(), for good.
  void close();

 private:
  struct Share {  // A group's part of the current batch.
    Group* group;
    size_t start;
  };

  bool apply_requests();  // False once closed.
  void join(GroupOptions options);
  void receive_replies(double seconds);
  void fill_batch();
  void erase(const Group* group);

  const std::shared_ptr<RolloutStore> store_;
  const BatchArrays batch_;
  const bool lockstep_;
  Waker requested_;
  Notices notices_;

  // Used only by the acting thread.
  std::unordered_map<int64_t, ColumnWriter> writers_;  // By env id.
  std::vector<std::unique_ptr<Group>> groups_;
  std::vector<Group*> ready_;  // Oldest first, so that none starves.
  std::vector<Share> shares_;
  size_t batch_rows_ = 0;
  std::string env_options_;
  Clock::time_point looked_at_;

  std::mutex mutex_;                    // Guards all that follows.
  std::vector<GroupOptions> requests_;  // One with no link leaves.
  std::optional<std::string> new_env_options_;
  bool closed_ = false;
};

}  // namespace torchbeast
