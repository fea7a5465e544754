// Feeds a pool replies of any bytes. scripts/fuzz runs it under libFuzzer.
//
// The input: the group's size and its frame stack, one byte each; then replies,
// each after a byte that gives its length in eights. The last takes what is left.
#include <algorithm>
#include <cstdlib>

#include "../cc/fixtures.h"

namespace torchbeast::testing {
namespace {

// Whatever a peer sends, these hold of all that the learner gets.
void check(const Rollout& rollout) {
  for (size_t t = 0; t < rollout.valid.size(); ++t) {
    const bool is_blank = rollout.steps.reward[t + 1] == 0 && rollout.terminated[t] == 0;
    if (rollout.valid[t] > 1 || rollout.steps.first[t + 1] > 1) std::abort();
    if (rollout.valid[t] == 0 && !(is_blank && rollout.steps.first[t + 1] == 1)) std::abort();
  }
}

void feed(ConstBytes input) {
  const auto next_byte = [&input]() -> size_t {
    if (input.empty()) return 0;
    const auto byte = static_cast<uint8_t>(input.front());
    input.remove_prefix(1);
    return byte;
  };
  Ints env_ids{0, 1, 2};
  env_ids.resize(1 + (next_byte() % 3));
  const std::vector<std::vector<FrameStack>> layouts{
      {}, {{0, 1, 4, 2}}, {{0, 2, 4, 1}}, {{0, 2, 2, 2}}};
  const auto& stacks = layouts[next_byte() % layouts.size()];

  Rig rig(2, 1);
  auto link = rig.join(env_ids, 30, stacks);
  while (!input.empty()) {
    const size_t wanted = 8 * next_byte();
    const size_t size = std::min(wanted, input.size());
    link->reply(std::string(input.substr(0, size)));
    input.remove_prefix(size);
    while (!rig.act(0, 0).empty()) {
      while (const auto rollout = rig.take()) check(*rollout);
    }
    // No reply may stall the pool: it is either answered or refused.
    if (!is_readable(link->far_descriptor())) std::abort();
    if (!link->next_actions()) link = rig.join(env_ids, 30, stacks);
  }
}

}  // namespace
}  // namespace torchbeast::testing

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  torchbeast::testing::feed({reinterpret_cast<const char*>(data), size});
  return 0;
}
