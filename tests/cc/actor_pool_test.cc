#include <gtest/gtest.h>

#include <future>
#include <map>
#include <thread>
#include <tuple>

#include "fixtures.h"

namespace torchbeast::testing {
namespace {

Notice only_notice(Rig& rig) {
  const auto notices = rig.pool().notices().take();
  EXPECT_EQ(notices.size(), 1U);
  EXPECT_FALSE(is_readable(rig.pool().notices().descriptor()));
  return notices.at(0);
}

TEST(ActorPool, BatchesEveryReadyGroupAndScattersTheAnswers) {
  Rig rig(5, 1);
  const auto two = rig.join({0, 1});
  const auto silent = rig.join({2});
  const auto one = rig.join({3});
  two->reply(block("ff", {1, 2}));
  one->reply(block("f", {3}));
  EXPECT_EQ(rig.act(), (Ints{1, 2, 3}));
  EXPECT_EQ(two->next_actions(), on_wire<int64_t>({101, 102}));
  EXPECT_EQ(one->next_actions(), on_wire<int64_t>({103}));
}

TEST(ActorPool, AGroupThatDoesNotFitGoesFirstInTheNextBatch) {
  Rig rig(5, 1, 2);
  const auto left = rig.join({0, 1});
  const auto right = rig.join({2, 3});
  right->reply(block("ff", {3, 4}));
  rig.step(*left, block("ff", {1, 2}));
  left->reply(block("..", {5, 6}));
  EXPECT_EQ(rig.act(), (Ints{3, 4}));
}

TEST(ActorPool, AFullQueueHoldsActingUntilTheLearnerTakes) {
  Rig rig(1, 1);
  const auto link = rig.join({0});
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
  const auto leaver = rig.join({0});
  auto acting = std::async(std::launch::async, [&] { return rig.act(); });
  rig.pool().remove_group(0);
  EXPECT_EQ(leaver->next_actions(), std::nullopt);
  rig.join({1})->reply(block("f", {9}));
  EXPECT_EQ(acting.get(), Ints{9});
}

TEST(ActorPool, AFailedGroupIsNamedAndTheOthersGoOn) {
  Rig rig(5, 1);
  rig.join({0})->reply(block("f", {1}));
  rig.join({1})->fail(LinkError("it broke", Ending::kFault));
  EXPECT_EQ(rig.act(), Ints{1});
  const Notice notice = only_notice(rig);
  EXPECT_EQ(std::tie(notice.kind, notice.group, notice.text, notice.ending),
            std::tuple(Notice::Kind::kEnded, 1, "it broke", Ending::kFault));
}

TEST(ActorPool, AnOverdueGroupIsReportedAndMayStillAnswer) {
  Rig rig(5, 1);
  const auto link = rig.join({0}, 0);
  EXPECT_TRUE(rig.act(0, 0).empty());
  EXPECT_EQ(only_notice(rig).kind, Notice::Kind::kOverdue);
  link->reply(block("f", {1}));
  EXPECT_EQ(rig.act(), Ints{1});
  EXPECT_EQ(only_notice(rig).kind, Notice::Kind::kAnswered);
}

TEST(ActorPool, AReplyThatCameInTimeIsNeverLate) {
  Rig rig(5, 1);
  rig.join({0}, 0)->reply(block("f", {1}));
  EXPECT_EQ(rig.act(), Ints{1});
  EXPECT_TRUE(rig.pool().notices().take().empty());
}

TEST(ActorPool, AnEnvMustResetAfterItsEnd) {
  Rig rig(5, 1);
  const auto link = rig.join({4});
  rig.step(*link, block("f", {1}));
  rig.step(*link, block("t", {2}));
  link->reply(block(".", {3}));
  EXPECT_TRUE(rig.act(0, 0).empty());
  EXPECT_EQ(only_notice(rig).text, "env 4 went on without a reset");
}

TEST(ActorPool, AColumnOutlivesItsGroupAndGoesOnWithAnInvalidStep) {
  Rig rig(3, 1);
  const auto lost = rig.join({4});
  rig.step(*lost, block("f", {1}));
  rig.step(*lost, block(".", {2}));
  rig.pool().remove_group(4);
  const auto next = rig.join({5, 4});
  rig.step(*next, block("fT", {9, 3}));
  rig.step(*next, block("..", {9, 4}));
  const Rollout rollout = rig.take().value();
  EXPECT_EQ(rollout.steps.observation, (Ints{1, 2, 3, 4}));
  EXPECT_EQ(rollout.valid, (Flags{1, 0, 1}));
}

TEST(ActorPool, AReplacementSaysWhetherItsEnvHadProgressed) {
  Rig rig(99, 1);
  const auto link = rig.join({4});
  const std::string replaced =
      block("f", {1}) + event(4, {0}) + on_wire<uint32_t>({3}) + "why.....";
  rig.step(*link, block("f", {1}));
  for (int64_t step = 0; step < kStepsOfProgress; ++step) rig.step(*link, block(".", {2}));
  EXPECT_EQ(only_notice(rig).kind, Notice::Kind::kProgressed);
  for (const bool had_progressed : {true, false}) {
    rig.step(*link, replaced);
    const Notice notice = only_notice(rig);
    EXPECT_EQ(std::tie(notice.env_id, notice.text, notice.had_progressed),
              std::tuple(4, "why", had_progressed));
  }
}

TEST(ActorPool, NewOptionsFollowTheNextActionsOfGroupsThatTakeThem) {
  Rig rig(9, 1);
  const auto plain = rig.join({0});
  const auto taker = std::make_shared<BridgeLink>();
  rig.pool().add_group({1, taker, {1}, on_wire(Ints{0}), 30, {}, "old"});
  rig.pool().set_env_options("new");
  const std::string actions = on_wire<int64_t>({101});
  EXPECT_EQ(rig.step(*plain, block("f", {1})), actions);
  EXPECT_EQ(rig.step(*taker, block("f", {1})),
            actions + on_wire<uint32_t>({1, 3}) + on_wire<char>({'n', 'e', 'w'}));
  EXPECT_EQ(rig.step(*taker, block(".", {1})), actions);
}

TEST(ActorPool, RebuildsFrameStacksAlongEitherAxis) {
  using Pairs = std::vector<uint16_t>;
  const auto frames = [](const Pairs& newest) {
    return block("ff", {0, 0}).substr(0, 32) + on_wire(newest);
  };
  Rig oldest_first(9, 1), interleaved(9, 1);
  auto link = oldest_first.join({0, 1}, 30, {{0, 1, 4, 2}});
  link->reply(frames({1, 8}) + event(3, {1}) + on_wire(Pairs{5, 6, 7}));
  EXPECT_EQ(on_wire(oldest_first.act()), on_wire(Pairs{0, 0, 0, 1, 5, 6, 7, 8}));
  link->next_actions();
  link->reply(frames({2, 9}) + event(3, {}));
  EXPECT_EQ(on_wire(oldest_first.act()), on_wire(Pairs{0, 0, 1, 2, 6, 7, 8, 9}));

  link = interleaved.join({0, 1}, 30, {{0, 2, 2, 2}});
  interleaved.step(*link, frames({1, 2, 3, 4}) + event(3, {}));
  link->reply(frames({5, 6, 7, 8}) + event(3, {0}) + on_wire(Pairs{11, 12}));
  EXPECT_EQ(on_wire(interleaved.act()), on_wire(Pairs{11, 5, 12, 6, 3, 7, 4, 8}));
  EXPECT_THROW(interleaved.join({2}, 30, {{0, 1, 3, 2}}), std::invalid_argument);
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
    links.push_back(rig.join(env_ids));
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
