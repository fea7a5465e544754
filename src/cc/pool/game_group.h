#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "pool/column_writer.h"
#include "pool/group.h"
#include "pool/matchmaker.h"

namespace torchbeast {

// Envs with players. A reply has rows for only some of them, and each row goes to the policy that
// has that player's seat in the env's current game.
class GameGroup final : public Group {
 public:
  // By policy, then player, then env. Null where the policy never plays that player.
  using Writers = std::vector<ColumnWriter*>;

  // `layouts` has one for each player. All that is borrowed must outlive the group.
  GameGroup(GroupOptions group_options, const Policies& policies,
            std::vector<const RowLayout*> layouts, Writers writers, Matchmaker& matchmaker,
            Notices& notices);
  GameGroup(const GameGroup&) = delete;
  GameGroup& operator=(const GameGroup&) = delete;
  ~GameGroup() override;

  void add_demands(std::vector<Demand>& demands) const override;
  void begin_rows(std::vector<size_t>& counts) override;
  void end_rows(const std::vector<int64_t>& policy_versions) override;

 private:
  struct Row {
    size_t player;
    size_t env;
    size_t policy;
    ColumnWriter* writer;
    size_t index = 0;  // In its policy's batch.
    std::optional<Episode> episode = std::nullopt;
  };

  const Replacements& decode(ConstBytes reply) override;
  void list_rows();
  void end_game(size_t env, GameResult result);

  const Policies& policies_;
  std::vector<const RowLayout*> layouts_;
  Writers writers_;
  Matchmaker& matchmaker_;
  std::vector<Fields> sent_leaves_;  // By player, as are the next two.
  std::vector<std::vector<int64_t>> numbers_;
  std::vector<size_t> action_starts_;
  std::vector<std::optional<Lineup>> lineups_;  // By env, while it is in a game.
  GamesReply reply_;
  std::vector<Row> rows_;
  std::string actions_;
};

}  // namespace torchbeast
