#include "pool/frame_history.h"

#include <cstring>

namespace torchbeast {
namespace {

// Spreads `count` runs of `size` bytes out, to one every `stride`.
void scatter(char* target, size_t stride, const char* source, size_t size, size_t count) {
  if (size == 1) {
    for (size_t run = 0; run < count; ++run) target[run * stride] = source[run];
    return;
  }
  for (size_t run = 0; run < count; ++run) {
    std::memcpy(target + (run * stride), source + (run * size), size);
  }
}

}  // namespace

FrameHistory::FrameHistory(const ReplyFormat& format) : format_(format) {
  for (const FrameStack& stack : format.frame_stacks) {
    stacks_.emplace_back(format.num_envs * format.observation[stack.leaf].size);
  }
}

void FrameHistory::complete(StepsReply& reply) {
  for (size_t index = 0; index < stacks_.size(); ++index) {
    const auto [leaf, outer, depth, inner] = format_.frame_stacks[index];
    const size_t stride = depth * inner;
    const size_t older = stride - inner;
    char* stacks = stacks_[index].data();
    // What moves into a newest frame from the next run is overwritten at once.
    std::memmove(stacks, stacks + inner, stacks_[index].size() - inner);
    scatter(stacks + older, stride, reply.observation[leaf], inner, format_.num_envs * outer);

    const Event& event = reply.older_frames[index];
    for (size_t position = 0; position < event.envs.size(); ++position) {
      scatter(stacks + (event.envs[position] * outer * stride), stride,
              event.arrays[0] + (position * outer * older), older, outer);
    }
    reply.observation[leaf] = stacks;
  }
}

}  // namespace torchbeast
