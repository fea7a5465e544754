#include <gtest/gtest.h>

#include <array>
#include <random>

#include "fixtures.h"

namespace torchbeast::testing {
namespace {

// A policy whose action is its own number, plus ten times the player's.
struct Seat {
  explicit Seat(size_t batch_size)
      : store(std::make_shared<RolloutStore>(RowLayout({{8, 8}, {8}, {}, {}}), 1, batch_size, 4)) {}

  Policy policy() {
    return {store,
            {4,
             {bytes_of(steps.observation), bytes_of(player), bytes_of(steps.last_action),
              bytes_of(steps.reward), bytes_of(steps.first)},
             {},
             {bytes_of(action), bytes_of(log_prob)},
             {},
             {}},
            {0, 1}};
  }

  std::shared_ptr<RolloutStore> store;
  Steps steps{4};
  Ints player = Ints(4), action = Ints(4);
  std::vector<float> log_prob = std::vector<float>(4);
};

// Two envs of two players. Policy 0 learns, and policy 1 does not.
struct Games : ::testing::Test {
  Games() {
    pool.set_lineups({{7, {0, 1}}, {8, {1, 0}}});
    join();
  }

  void join() {
    link = std::make_shared<BridgeLink>();
    pool.add_group({0, link, {0, 1}, "", 30, {}});
  }

  // One letter for each env, as `block` takes them, or a space for no row.
  static std::string rows(const std::string& kinds) {
    return on_wire(Flags{kinds[0] != ' ', kinds[1] != ' '}) + block(kinds, {1, 2});
  }

  std::string step(const std::string& reply) {
    link->reply(reply);
    pool.next_batch(0);
    counts = pool.counts();
    for (size_t at = 0; at < 2; ++at) {
      for (size_t row = 0; row < counts[at]; ++row) {
        seats[at].action[row] = static_cast<int64_t>(at) + (10 * seats[at].player[row]);
      }
    }
    pool.answer({0, 0});
    return is_readable(link->far_descriptor()) ? link->next_actions().value_or("closed") : "held";
  }

  const std::string both_begin = on_wire(Flags{1, 1}), none_begins = on_wire(Flags{0, 0});
  std::array<Seat, 2> seats{Seat(4), Seat(0)};
  ActorPool pool{Policies{seats[0].policy(), seats[1].policy()}};
  std::shared_ptr<BridgeLink> link;
  std::vector<size_t> counts;
};

TEST_F(Games, EachRowGoesToThePolicyThatHasItsSeat) {
  EXPECT_EQ(step(both_begin + rows("ff") + rows("f ")), on_wire(Ints{0, 1, 11, 0}));
  EXPECT_EQ(counts, (std::vector<size_t>{1, 2}));
  EXPECT_EQ(step(none_begins + rows("..") + rows(".f")), on_wire(Ints{0, 1, 11, 10}));
  EXPECT_EQ(seats[0].store->count(0), 1U);
  EXPECT_EQ(seats[1].store->count(0), 0U);
}

TEST_F(Games, AReplyWithNoRowIsAnsweredAtOnce) {
  link->reply(both_begin + rows("  ") + rows("  "));
  EXPECT_EQ(pool.next_batch(0), 0U);
  EXPECT_TRUE(is_readable(link->far_descriptor()));
}

TEST_F(Games, AGameKeepsItsLineupToItsEndAndReportsIt) {
  step(both_begin + rows("ff") + rows("ff"));
  pool.set_lineups({{9, {0, 0}}});
  step(none_begins + rows("t.") + rows("t.") + event(5, {0}) + on_wire<double>({1, -1}) +
       on_wire(Ints{1}) + on_wire(Flags{0}));
  EXPECT_EQ(counts, (std::vector<size_t>{2, 2}));
  EXPECT_TRUE(pool.matchmaker().is_playing(1));
  pool.remove_group(0);
  pool.next_batch(0);
  EXPECT_FALSE(pool.matchmaker().is_playing(1));

  const auto results = pool.matchmaker().take_results();
  ASSERT_EQ(results.size(), 2U);
  EXPECT_EQ(results[0].lineup, 7);
  EXPECT_EQ(results[0].returns, (std::vector<double>{1, -1}));
  EXPECT_EQ(results[1].lineup, 8);
  EXPECT_TRUE(results[1].returns.empty());
}

TEST_F(Games, RowsOutsideAGameOrAnEpisodeAreRefused) {
  for (const std::string& reply :
       {none_begins + rows("f ") + rows("  "), both_begin + rows(". ") + rows("  "),
        both_begin + rows("f ") + rows("  ") + event(1, {3}) + on_wire(Ints{0, 0})}) {
    EXPECT_EQ(step(reply), "closed");
    join();
  }
  EXPECT_THROW(pool.set_lineups({{0, {0}}}), std::invalid_argument);
}

TEST_F(Games, NoDamagedReplyStallsThePool) {
  const std::string whole = both_begin + rows("ff") + rows("f ") + event(1, {2}) +
                            on_wire(Ints{0, 0}) + event(5, {1}) + on_wire(Ints{0, 0, 0, 0});
  std::mt19937 random(0);
  for (int trial = 0; trial < 3000; ++trial) {
    std::string reply = whole.substr(0, trial % 4 == 0 ? random() % whole.size() : whole.size());
    if (!reply.empty()) reply[random() % reply.size()] = static_cast<char>(random() % 6);
    const std::string actions = step(reply);
    ASSERT_NE(actions, "held");
    if (actions == "closed") join();
    seats[0].store->count(1);  // Drops what has finished.
  }
}

}  // namespace
}  // namespace torchbeast::testing
