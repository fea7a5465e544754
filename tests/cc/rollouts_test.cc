#include <gtest/gtest.h>

#include "fixtures.h"

namespace torchbeast::testing {
namespace {

// One env through rows 1, 2, 3 and so on, of the given kinds.
Rollout rollout_of(const std::string& kinds) {
  Rig rig(kinds.size() - 1, 1);
  const auto link = rig.join({7});
  for (size_t row = 0; row < kinds.size(); ++row) {
    rig.step(*link, block(kinds.substr(row, 1), {static_cast<int64_t>(row) + 1}));
  }
  return rig.take().value();
}

TEST(Rollouts, AlignActionsWithTheirResults) {
  const Rollout rollout = rollout_of("f..");
  EXPECT_EQ(rollout.steps.observation, (Ints{1, 2, 3}));
  EXPECT_EQ(rollout.action, (Ints{101, 102}));
  EXPECT_EQ(rollout.steps.last_action, (Ints{0, 101, 102}));
  EXPECT_EQ(rollout.steps.reward, (std::vector<float>{0, 0.2F, 0.3F}));
  EXPECT_EQ(rollout.env_id, Ints{7});
  EXPECT_EQ(rollout.summary.tally.episode_step_sum, 1 + 2);
}

TEST(Rollouts, TheStepAfterAFinalRowIsInvalid) {
  const Rollout rollout = rollout_of("ftfcf");
  EXPECT_EQ(rollout.steps.first, (Flags{1, 0, 1, 0, 1}));
  EXPECT_EQ(rollout.terminated, (Flags{1, 0, 0, 0}));
  EXPECT_EQ(rollout.valid, (Flags{1, 0, 1, 0}));
  EXPECT_EQ(rollout.steps.last_action, (Ints{0, 101, 0, 103, 0}));
  EXPECT_EQ(rollout.steps.reward, (std::vector<float>{0, 0.2F, 0, 0.4F, 0}));
  EXPECT_EQ(rollout.summary.tally.valid_steps, 2);
}

TEST(Rollouts, WithNoFinalObservationOnlyATerminationIsValid) {
  const Rollout rollout = rollout_of("fTCf");
  EXPECT_EQ(rollout.valid, (Flags{1, 0, 0}));
  EXPECT_EQ(rollout.terminated, (Flags{1, 0, 0}));
  EXPECT_EQ(rollout.steps.reward, (std::vector<float>{0, 0.2F, 0, 0}));
}

TEST(Rollouts, ASameStepResetAddsTwoRowsAcrossTheBoundary) {
  Rig rig(2, 1);
  const auto link = rig.join({0});
  rig.step(*link, block("f", {1}));
  rig.step(*link, block(".", {2}));
  const std::string ending = block("C", {4}) + event(1, {0}) + on_wire<double>({5}) +
                             on_wire<int64_t>({2}) + event(2, {0}) + on_wire<int64_t>({3});
  EXPECT_EQ(rig.step(*link, ending, 2), on_wire<int64_t>({104}));
  const Rollout before = rig.take().value();
  EXPECT_EQ(before.steps.observation, (Ints{1, 2, 3}));
  EXPECT_EQ(before.valid, (Flags{1, 1}));
  ASSERT_EQ(before.summary.tally.episodes.size(), 1U);
  EXPECT_EQ(before.summary.tally.episodes[0].total_reward, 5);

  rig.step(*link, block(".", {5}));
  const Rollout after = rig.take().value();
  EXPECT_EQ(after.steps.observation, (Ints{3, 4, 5}));
  EXPECT_EQ(after.steps.first, (Flags{0, 1, 0}));
  EXPECT_EQ(after.valid, (Flags{0, 1}));
  EXPECT_EQ(after.state, Ints{2});  // Rows 1 and 2 came before row 0.
  EXPECT_TRUE(after.summary.tally.episodes.empty());
}

TEST(Rollouts, OneEnvFillsAWideBatchInOrder) {
  Rig rig(1, 3);
  const auto link = rig.join({0});
  rig.step(*link, block("f", {1}));
  for (const int64_t row : {2, 3, 4}) {
    EXPECT_FALSE(rig.take());
    rig.step(*link, block(".", {row}), 1, row);
  }
  const Rollout rollout = rig.take().value();
  EXPECT_EQ(rollout.steps.observation, (Ints{1, 2, 3, 2, 3, 4}));
  EXPECT_EQ(rollout.version, (Ints{0, 2, 3}));
  EXPECT_EQ(rollout.summary.oldest_version, 0);
  EXPECT_DOUBLE_EQ(rollout.summary.mean_version, 5.0 / 3);
}

TEST(Rollouts, StaleColumnsAreDroppedAndCounted) {
  Rig rig(1, 1);
  const auto link = rig.join({0});
  rig.step(*link, block("f", {1}), 1, 3);
  rig.step(*link, block(".", {2}), 1, 4);
  EXPECT_FALSE(rig.take(kNoWait, 4));
  rig.step(*link, block(".", {3}), 1, 4);
  const Rollout rollout = rig.take(kNoWait, 4).value();
  EXPECT_EQ(rollout.steps.observation, (Ints{2, 3}));
  EXPECT_EQ(rollout.summary.dropped_columns, 1U);
}

TEST(Rollouts, ArraysOfTheWrongSizeAreRefused) {
  RolloutStore store(RowLayout({{8}, {8}, {}, {8}}), 2, 2, 2);
  Rollout too_short(1, 2);
  EXPECT_THROW(store.take(too_short.arrays()), std::invalid_argument);
  Rollout too_early(2, 2);
  EXPECT_THROW(store.take(too_early.arrays()), std::invalid_argument);
}

}  // namespace
}  // namespace torchbeast::testing
