#include "pool/wire.h"

#include <gtest/gtest.h>

#include <cmath>
#include <random>

#include "fixtures.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size);

namespace torchbeast::testing {
namespace {

void decode(StepsReply& reply, const std::string& bytes) {
  reply.decode(bytes, ReplyFormat(3, {{0, 8}}));
}

TEST(Wire, ReadsTheBlockAndBothEvents) {
  const std::string bytes = block(".Tc", {1, 2, 3}) + event(1, {1, 2}) + on_wire<double>({0.5, 7}) +
                            on_wire<int64_t>({4, 9}) + event(2, {1}) + on_wire<int64_t>({42});
  StepsReply reply;
  decode(reply, bytes);
  EXPECT_EQ(load<int64_t>(reply.observation[0] + 16), 3);
  EXPECT_EQ(reply.episodes.envs, (std::vector<uint32_t>{1, 2}));
  EXPECT_EQ(episode_at(reply.episodes, 1).total_reward, 7);
  EXPECT_EQ(episode_at(reply.episodes, 1).length, 9);
  EXPECT_EQ(load<int64_t>(reply.final_observations.arrays[0]), 42);

  decode(reply, block("...", {1, 2, 3}));
  EXPECT_TRUE(reply.episodes.envs.empty());
  EXPECT_TRUE(reply.final_observations.envs.empty());
}

TEST(Wire, RefusesEveryCutThatIsNotAWholeReply) {
  const std::string whole_block = block("..T", {1, 2, 3});
  const std::string bytes = whole_block + event(2, {2}) + on_wire<int64_t>({42});
  StepsReply reply;
  for (size_t size = 0; size < bytes.size(); ++size) {
    if (size == whole_block.size()) continue;
    EXPECT_THROW(decode(reply, bytes.substr(0, size)), LinkError) << size;
  }
}

TEST(Wire, RefusesMalformedEvents) {
  const std::string one = on_wire<int64_t>({42});
  const std::vector<std::string> endings = {
      event(9, {}),                                  // An unknown kind.
      event(2, {3}) + one,                           // An env outside the group.
      event(2, {2, 1}) + one + one,                  // Out of order.
      event(2, {0}) + one,                           // An env that did not end.
      event(2, {1}) + one + event(2, {2}) + one,     // One kind twice.
      on_wire<uint32_t>({2, UINT32_MAX}),            // A count that nothing backs.
      event(4, {0}) + on_wire<uint32_t>({0}),        // A replacement that was not reset.
      event(4, {1}) + on_wire<uint32_t>({9}) + one,  // Its reason is cut short.
  };
  StepsReply reply;
  for (const std::string& ending : endings) {
    EXPECT_THROW(decode(reply, block(".TC", {1, 2, 3}) + ending), LinkError);
  }
}

TEST(Wire, RefusesARewardThatIsNotFinite) {
  StepsReply reply;
  const std::string bytes = on_wire<float>({0, 0, NAN}) + block("...", {1, 2, 3}).substr(16);
  EXPECT_THROW(decode(reply, bytes), LinkError);
}

// So that the fuzzer's harness keeps building, and runs under the sanitizers.
TEST(Wire, ThePoolSurvivesRandomReplies) {
  std::mt19937 random(0);
  for (int round = 0; round < 2000; ++round) {
    std::vector<uint8_t> bytes(random() % 400);
    for (uint8_t& byte : bytes) byte = static_cast<uint8_t>(random() % 4 == 0 ? random() % 8 : 0);
    EXPECT_NO_THROW(LLVMFuzzerTestOneInput(bytes.data(), bytes.size()));
  }
}

}  // namespace
}  // namespace torchbeast::testing
