#pragma once

#include <cstddef>
#include <cstdint>
#include <mutex>
#include <unordered_map>
#include <vector>

namespace torchbeast {

// Who plays one game.
struct Lineup {
  int64_t id = 0;                // The caller's.
  std::vector<size_t> policies;  // One for each player.
};

struct GameResult {
  int64_t env_id = 0;
  int64_t lineup = 0;
  std::vector<double> returns;  // One for each player, or none if a fault ended the game.
  int64_t length = 0;
  bool is_cut = false;  // By the hello's limit.
};

// Gives each new game a lineup, and gathers the results. Thread-safe; never blocks.
class Matchmaker {
 public:
  // Past this many unread, results are dropped.
  static constexpr size_t kLimit = size_t{1} << 18U;

  // Each env takes these in turn, from its next game on. There must be at least one.
  void set_lineups(std::vector<Lineup> lineups);

  Lineup begin(int64_t env_id);
  void end(const Lineup& lineup, GameResult result);

  std::vector<GameResult> take_results();
  // Whether the policy plays in a game that is under way.
  bool is_playing(size_t policy);

 private:
  std::mutex mutex_;  // Guards all that follows.
  std::vector<Lineup> lineups_;
  std::unordered_map<int64_t, size_t> games_of_env_;
  std::unordered_map<size_t, size_t> seats_of_policy_;
  std::vector<GameResult> results_;
};

}  // namespace torchbeast
