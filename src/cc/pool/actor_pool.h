#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "pool/column_writer.h"
#include "pool/game_group.h"
#include "pool/group.h"
#include "pool/matchmaker.h"
#include "pool/notices.h"
#include "pool/policy.h"
#include "waker.h"

namespace torchbeast {

// Batches the replies of many groups for inference, and sends the answers back.
// It has no thread of its own: the acting thread calls next_batch() and answer()
// in turn, and the learner takes rollouts from the stores. The other methods are
// thread-safe and never block.
class ActorPool {
 public:
  // The memory behind each batch must outlive the pool. In `lockstep`, a batch waits
  // for all groups and holds them in the order that they joined, so that it does
  // not depend on their speeds.
  explicit ActorPool(Policies policies, bool lockstep = false);

  // Both take effect in next_batch(), in order. A group that leaves has its link
  // closed. Its envs' unfinished columns wait for the next group that has those
  // envs, and go on with an invalid step.
  void add_group(GroupOptions options);
  void remove_group(int64_t id);

  // From the next batch on, every group that takes options is sent these.
  void set_env_options(std::string json);

  // For envs with players, before a group joins. See Matchmaker.
  void set_lineups(std::vector<Lineup> lineups);
  Matchmaker& matchmaker() { return matchmaker_; }

  // A group that fails leaves the pool by itself, and says so here.
  Notices& notices() { return notices_; }

  // Writes the rows of every group that is ready into the batch arrays, and
  // returns how many. Blocks until a group has replied and the stores have room
  // for it. Returns 0 after `timeout_seconds`, and nothing after close().
  std::optional<size_t> next_batch(double timeout_seconds);

  // How many of the last batch's rows each policy has.
  const std::vector<size_t>& counts() const { return counts_; }

  // Takes the answers to the last batch, and the version of each policy that gave them.
  void answer(const std::vector<int64_t>& policy_versions);

  // Wakes next_batch() and wait_for_rollout(), for good.
  void close();

 private:
  bool apply_requests();  // False once closed.
  void join(GroupOptions options);
  GameGroup::Writers writers_for(const GroupOptions& options);
  bool has_room_for(const Group& group);
  void receive_replies(double seconds);
  void fill_batch();
  void erase(const Group* group);

  const Policies policies_;
  std::vector<const RowLayout*> layouts_of_players_;
  const bool lockstep_;
  Waker requested_;
  Notices notices_;
  Matchmaker matchmaker_;

  // Used only by the acting thread.
  std::vector<std::map<std::pair<int64_t, size_t>, ColumnWriter>> writers_;  // By env id, player.
  std::vector<std::unique_ptr<Group>> groups_;
  std::vector<Group*> ready_;  // Oldest first, so that none starves.
  std::vector<Group*> in_batch_;
  std::vector<size_t> counts_;  // By policy, as are the next and writers_.
  std::vector<Demand> demands_;
  std::string env_options_;
  Clock::time_point looked_at_;

  std::mutex mutex_;                    // Guards all that follows.
  std::vector<GroupOptions> requests_;  // One with no link leaves.
  std::optional<std::string> new_env_options_;
  bool closed_ = false;
};

}  // namespace torchbeast
