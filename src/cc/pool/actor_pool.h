#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "pool/column_writer.h"
#include "pool/group.h"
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

  // Both take effect in next_batch(). A group that leaves has its link closed
  // and loses its unfinished columns.
  void add_group(GroupOptions options);
  void remove_group(std::string name);

  // Writes the rows of every group that is ready into the batch arrays, and
  // returns how many. Blocks until a group has replied and the store has room
  // for it. Returns 0 after close(). Throws LinkError, which names the group, if
  // one fails or passes its timeout; that group has then left the pool.
  size_t next_batch();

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
  void receive_replies(bool may_block);
  void fill_batch();
  void erase(const Group* group);

  const std::shared_ptr<RolloutStore> store_;
  const BatchArrays batch_;
  const bool lockstep_;
  Waker requests_;

  // Used only by the acting thread.
  std::vector<std::unique_ptr<Group>> groups_;
  std::vector<Group*> ready_;  // Oldest first, so that none starves.
  std::vector<Share> shares_;
  size_t batch_rows_ = 0;

  std::mutex mutex_;  // Guards all that follows.
  std::vector<GroupOptions> joining_;
  std::vector<std::string> leaving_;
  bool closed_ = false;
};

}  // namespace torchbeast
