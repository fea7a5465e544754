#pragma once

#include <vector>

#include "pool/wire.h"

namespace torchbeast {

// Rebuilds whole frame stacks from the frames that a group's replies carry.
class FrameHistory {
 public:
  // Stacks begin as zeros. `format` must outlive the history.
  explicit FrameHistory(const ReplyFormat& format);

  // Takes in every reply, in order, and points its stacked leaves at whole
  // stacks, which are valid until the next call.
  void complete(StepsReply& reply);

 private:
  const ReplyFormat& format_;
  std::vector<std::vector<char>> stacks_;  // [N, outer, depth, inner] for each.
};

}  // namespace torchbeast
