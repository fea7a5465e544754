#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "pool/column_writer.h"
#include "pool/frame_history.h"
#include "pool/group.h"

namespace torchbeast {

// Single-agent envs: each has a row in every reply, for the pool's one policy. A reply with final
// observations takes two batches, so that the agent sees the final row before the reset.
class EnvGroup final : public Group {
 public:
  // `policy` and `writers`, one for each env, must outlive the group.
  EnvGroup(GroupOptions group_options, const Policy& policy, std::vector<ColumnWriter*> writers,
           Notices& notices);

  void add_demands(std::vector<Demand>& demands) const override;
  void begin_rows(std::vector<size_t>& counts) override;
  void end_rows(const std::vector<int64_t>& policy_versions) override;

 private:
  const Replacements& decode(ConstBytes reply) override;
  void check_resets() const;
  size_t waiting_rows() const;
  size_t env_of_row(size_t row) const;
  void send_actions();

  const RowLayout& layout_;
  const BatchArrays& batch_;
  std::vector<ColumnWriter*> writers_;
  ReplyFormat format_;
  FrameHistory history_;
  StepsReply reply_;
  std::string actions_;
  bool owes_resets_ = false;  // The rows that follow the reply's final observations.
  size_t start_ = 0;          // In the current batch.
};

}  // namespace torchbeast
