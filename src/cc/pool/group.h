#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "links/link.h"
#include "pool/column_writer.h"
#include "pool/frame_history.h"
#include "pool/notices.h"
#include "pool/rollout_store.h"
#include "pool/wire.h"

namespace torchbeast {

using Clock = std::chrono::steady_clock;

struct GroupOptions {
  int64_t id = 0;  // For notices, and for leaving the pool.
  std::shared_ptr<Link> link;
  std::vector<int64_t> env_ids;
  std::string initial_state;   // One packed state for each env.
  double timeout_seconds = 0;  // After which a reply is overdue. May be infinite.
  std::vector<FrameStack> frame_stacks;
  // Those that its hello had; nothing if its server takes none.
  std::optional<std::string> env_options = std::nullopt;
};

// The envs behind one link, on their way round: reply, batch, actions, reply.
// A reply with final observations takes two batches, so that the agent sees the
// final row before the reset. For one thread; never blocks.
class Group {
 public:
  // `writers`, one for each env, must outlive the group.
  Group(GroupOptions options, const RowLayout& layout, std::vector<ColumnWriter*> writers,
        Notices& notices);
  Group(const Group&) = delete;
  Group& operator=(const Group&) = delete;
  ~Group() { options_.link->close(); }

  int64_t id() const { return options_.id; }
  size_t size() const { return writers_.size(); }
  int descriptor() const { return options_.link->descriptor(); }

  bool awaits_reply() const { return stage_ == Stage::kAwaitingReply; }
  // Until the awaited reply is overdue; negative once it is.
  double seconds_left(Clock::time_point now) const;
  // Takes the reply if it has come. Throws LinkError if it is bad, or none will.
  bool receive(Clock::time_point now);

  // Sends them with the next actions, if they are new to the group.
  void set_env_options(const std::string& env_options);

  // The rows that wait for a batch, and how many of them finish a column.
  size_t waiting_rows() const;
  size_t finishing_rows() const;

  // Put the waiting rows into a batch from `start` on, and take its answers.
  // The last answer to a reply sends the actions.
  void begin_rows(const BatchArrays& batch, size_t start);
  void end_rows(const BatchArrays& batch, size_t start, int64_t policy_version);

 private:
  enum class Stage : uint8_t { kAwaitingReply, kAllEnvs, kResetsAfterFinals };

  void check_resets() const;
  void post(Notice::Kind kind);
  void report_reply();
  size_t env_of_row(size_t row) const;
  void send_actions();

  GroupOptions options_;
  const RowLayout& layout_;
  std::vector<ColumnWriter*> writers_;
  Notices& notices_;
  ReplyFormat format_;
  FrameHistory history_;
  StepsReply reply_;
  std::string actions_;
  Stage stage_ = Stage::kAwaitingReply;
  Clock::time_point sent_at_ = Clock::now();
  bool owes_env_options_ = false;
  bool is_overdue_ = false;
  int64_t steps_ = -1;             // The first reply is the reset.
  std::vector<int64_t> built_at_;  // Each env's, in steps.
};

}  // namespace torchbeast
