#include <gtest/gtest.h>

#include <future>
#include <map>
#include <thread>

#include "fixtures.h"

namespace torchbeast::testing {
namespace {

std::string error_of_next_batch(Rig& rig) {
  try {
    rig.act();
  } catch (const LinkError& error) {
    return error.what();
  }
  return "no error";
}

TEST(ActorPool, BatchesEveryReadyGroupAndScattersTheAnswers) {
  Rig rig(5, 1);
  const auto two = rig.join("two", {0, 1});
  const auto silent = rig.join("silent", {2});
  const auto one = rig.join("one", {3});
  two->reply(block("ff", {1, 2}));
  one->reply(block("f", {3}));
  EXPECT_EQ(rig.act(), (Ints{1, 2, 3}));
  EXPECT_EQ(two->next_actions(), on_wire<int64_t>({101, 102}));
  EXPECT_EQ(one->next_actions(), on_wire<int64_t>({103}));
}

TEST(ActorPool, AGroupThatDoesNotFitGoesFirstInTheNextBatch) {
  Rig rig(5, 1, 2);
  const auto left = rig.join("left", {0, 1});
  const auto right = rig.join("right", {2, 3});
  right->reply(block("ff", {3, 4}));
  rig.step(*left, block("ff", {1, 2}));
  left->reply(block("..", {5, 6}));
  EXPECT_EQ(rig.act(), (Ints{3, 4}));
}

TEST(ActorPool, AFullQueueHoldsActingUntilTheLearnerTakes) {
  Rig rig(1, 1);
  const auto link = rig.join("group", {0});
  rig.step(*link, block("f", {1}));
  rig.step(*link, block(".", {2}));
  link->reply(block(".", {3}));
  auto acting = std::async(std::launch::async, [&] { return rig.act(); });
  EXPECT_EQ(acting.wait_for(std::chrono::milliseconds(100)), std::future_status::timeout);
  EXPECT_TRUE(rig.take());
  EXPECT_EQ(acting.get(), Ints{3});
}

TEST(ActorPool, CloseWakesActingAndTheLearner) {
  Rig rig(1, 1);
  auto acting = std::async(std::launch::async, [&] { return rig.act(); });
  auto learning = std::async(std::launch::async, [&] { return rig.take(10 * kGenerous); });
  rig.pool().close();
  EXPECT_TRUE(acting.get().empty());
  ASSERT_EQ(learning.wait_for(kGenerous), std::future_status::ready);
  EXPECT_FALSE(learning.get());
}

TEST(ActorPool, GroupsJoinAndLeaveWhileItWaits) {
  Rig rig(5, 1);
  const auto leaver = rig.join("leaver", {0});
  auto acting = std::async(std::launch::async, [&] { return rig.act(); });
  rig.pool().remove_group("leaver");
  EXPECT_EQ(leaver->next_actions(), std::nullopt);
  rig.join("joiner", {1})->reply(block("f", {9}));
  EXPECT_EQ(acting.get(), Ints{9});
}

TEST(ActorPool, AFailedGroupIsNamedAndTheOthersGoOn) {
  Rig rig(5, 1);
  rig.join("good", {0})->reply(block("f", {1}));
  rig.join("bad", {1})->fail("it broke");
  EXPECT_EQ(error_of_next_batch(rig), "bad: it broke");
  EXPECT_EQ(rig.act(), Ints{1});
}

TEST(ActorPool, ASilentGroupTimesOut) {
  Rig rig(5, 1);
  rig.join("slow", {0}, 0.01);
  EXPECT_EQ(error_of_next_batch(rig).rfind("slow: no reply within 0.01 s", 0), 0U);
}

TEST(ActorPool, AReplyThatCameInTimeIsNeverLate) {
  Rig rig(5, 1);
  rig.join("prompt", {0}, 0)->reply(block("f", {1}));
  EXPECT_EQ(rig.act(), Ints{1});
}

TEST(ActorPool, AnEnvMustResetAfterItsEnd) {
  Rig rig(5, 1);
  const auto link = rig.join("group", {4});
  rig.step(*link, block("f", {1}));
  rig.step(*link, block("t", {2}));
  link->reply(block(".", {3}));
  EXPECT_EQ(error_of_next_batch(rig), "group: env 4 went on without a reset");
}

// Env e observes 1000000 * e + its step count, until the link closes.
void count_up(BridgeLink& link, const Ints& env_ids) {
  Ints observation;
  for (const int64_t env : env_ids) observation.push_back(env * 1000000);
  link.reply(block(std::string(env_ids.size(), 'f'), observation));
  while (link.next_actions()) {
    for (int64_t& value : observation) ++value;
    link.reply(block(std::string(env_ids.size(), '.'), observation));
  }
}

TEST(ActorPool, UnderLoadEveryStepArrivesOnceAndInOrder) {
  constexpr size_t kLength = 3, kWidth = 4;
  Rig rig(kLength, kWidth);
  std::vector<std::shared_ptr<BridgeLink>> links;
  std::vector<std::thread> threads;
  for (const Ints& env_ids : {Ints{0, 1, 2}, Ints{3}, Ints{4, 5, 6, 7, 8}}) {
    links.push_back(rig.join(std::to_string(env_ids[0]), env_ids));
    threads.emplace_back([link = links.back(), env_ids] { count_up(*link, env_ids); });
  }
  threads.emplace_back([&] {
    while (!rig.act().empty()) {
    }
  });

  std::map<int64_t, int64_t> steps;
  for (int round = 0; round < 2000; ++round) {
    const Rollout rollout = rig.take(kGenerous).value();
    for (size_t b = 0; b < kWidth; ++b) {
      const int64_t env = rollout.env_id[b];
      EXPECT_EQ(rollout.state[b], steps[env]);
      for (size_t t = 0; t < kLength; ++t) {
        EXPECT_EQ(rollout.action[(t * kWidth) + b], (env * 1000000) + steps[env]++ + 100);
      }
    }
  }
  rig.pool().close();
  threads.back().join();
  threads.pop_back();
  for (const auto& link : links) link->close();
  for (std::thread& thread : threads) thread.join();
  EXPECT_EQ(steps.size(), 9U);
}

}  // namespace
}  // namespace torchbeast::testing
