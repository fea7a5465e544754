#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "links/link.h"
#include "pool/notices.h"
#include "pool/policy.h"
#include "pool/wire.h"

namespace torchbeast {

using Clock = std::chrono::steady_clock;

struct GroupOptions {
  int64_t id = 0;  // For notices, and for leaving the pool.
  std::shared_ptr<Link> link;
  std::vector<int64_t> env_ids;
  std::string initial_state;   // For each policy in turn, one packed state for each env.
  double timeout_seconds = 0;  // After which a reply is overdue. May be infinite.
  std::vector<FrameStack> frame_stacks;
  // Those that its hello had; nothing if its server takes none.
  std::optional<std::string> env_options = std::nullopt;
};

// The rows of a group that wait for one policy, and how many of them finish a column.
struct Demand {
  size_t rows = 0;
  size_t finishing = 0;
};

// The envs behind one link, on their way round: reply, batch, actions, reply. This class keeps
// the link and its deadline, and a subclass turns replies into rows. For one thread; never blocks.
class Group {
 public:
  Group(GroupOptions options, Notices& notices);
  Group(const Group&) = delete;
  Group& operator=(const Group&) = delete;
  virtual ~Group() { options_.link->close(); }

  int64_t id() const { return options_.id; }
  size_t size() const { return options_.env_ids.size(); }
  int descriptor() const { return options_.link->descriptor(); }

  bool awaits_reply() const { return awaits_reply_; }
  // Until the awaited reply is overdue; negative once it is.
  double seconds_left(Clock::time_point now) const;
  // Takes the reply if it has come. Throws LinkError if it is bad, or none will.
  bool receive(Clock::time_point now);

  // Sends them with the next actions, if they are new to the group.
  void set_env_options(const std::string& env_options);

  // In these three, each vector has one entry for each policy.
  virtual void add_demands(std::vector<Demand>& demands) const = 0;
  // Puts the waiting rows after the `counts` that the batch has, and raises those.
  virtual void begin_rows(std::vector<size_t>& counts) = 0;
  // Takes the answers. The last answer to a reply sends the actions.
  virtual void end_rows(const std::vector<int64_t>& policy_versions) = 0;

 protected:
  const GroupOptions& options() const { return options_; }
  virtual const Replacements& decode(ConstBytes reply) = 0;
  [[noreturn]] void refuse_missing_reset(size_t env) const;
  void send(const std::string& actions);

 private:
  void post(Notice::Kind kind);
  void report_reply(const Replacements& replacements);

  GroupOptions options_;
  Notices& notices_;
  Clock::time_point sent_at_ = Clock::now();
  bool awaits_reply_ = true;
  bool owes_env_options_ = false;
  bool is_overdue_ = false;
  int64_t steps_ = -1;             // The first reply is the reset.
  std::vector<int64_t> built_at_;  // Each env's, in steps.
};

}  // namespace torchbeast
