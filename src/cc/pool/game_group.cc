#include "pool/game_group.h"

#include <utility>

namespace torchbeast {

GameGroup::GameGroup(GroupOptions group_options, const Policies& policies,
                     std::vector<const RowLayout*> layouts, Writers writers, Matchmaker& matchmaker,
                     Notices& notices)
    : Group(std::move(group_options), notices),
      policies_(policies),
      layouts_(std::move(layouts)),
      writers_(std::move(writers)),
      matchmaker_(matchmaker),
      lineups_(size()) {
  for (const RowLayout* layout : layouts_) {
    numbers_.emplace_back(size(), static_cast<int64_t>(sent_leaves_.size()));
    sent_leaves_.emplace_back(layout->observation.begin(), layout->observation.end() - 1);
    action_starts_.push_back(actions_.size());
    for (const Field& field : layout->action) actions_.append(padded(size() * field.size), '\0');
  }
}

GameGroup::~GameGroup() {
  for (size_t env = 0; env < size(); ++env) end_game(env, {});
}

const Replacements& GameGroup::decode(ConstBytes reply) {
  reply_.decode(reply, size(), sent_leaves_);
  for (size_t env = 0; env < size(); ++env) {
    if (reply_.begins[env] != 0) {
      end_game(env, {});
      lineups_[env] = matchmaker_.begin(options().env_ids[env]);
    }
  }
  list_rows();
  const size_t num_players = layouts_.size();
  const Event& games = reply_.games;
  for (size_t position = 0; position < games.envs.size(); ++position) {
    GameResult result;
    for (size_t at = position * num_players; result.returns.size() < num_players; ++at) {
      result.returns.push_back(load<double>(games.arrays[0] + (at * sizeof(double))));
    }
    result.length = load<int64_t>(games.arrays[1] + (position * sizeof(int64_t)));
    result.is_cut = games.arrays[2][position] != 0;
    end_game(games.envs[position], std::move(result));
  }
  return reply_.replacements;
}

void GameGroup::list_rows() {
  rows_.clear();
  const auto& ended = reply_.episodes.envs;
  size_t next_end = 0;
  for (size_t player = 0; player < layouts_.size(); ++player) {
    GamesReply::Player& own = reply_.players[player];
    own.observation.push_back(reinterpret_cast<const char*>(numbers_[player].data()));
    for (size_t env = 0; env < size(); ++env) {
      if (own.has_row[env] == 0) continue;
      const std::optional<Lineup>& lineup = lineups_[env];
      if (!lineup) refuse_missing_reset(env);
      const size_t policy = lineup->policies[player];
      const size_t seat = (player * size()) + env;
      Row row{player, env, policy, writers_[(policy * layouts_.size() * size()) + seat]};
      if (!row.writer->in_episode() && own.first[env] == 0) refuse_missing_reset(env);
      if (next_end < ended.size() && ended[next_end] == seat) {
        row.episode = episode_at(reply_.episodes, next_end++);
      }
      rows_.push_back(row);
    }
  }
  if (next_end < ended.size()) throw LinkError("a player's episode ended without a row");
}

void GameGroup::end_game(size_t env, GameResult result) {
  if (const auto lineup = std::exchange(lineups_[env], std::nullopt)) {
    result.env_id = options().env_ids[env];
    matchmaker_.end(*lineup, std::move(result));
  }
}

void GameGroup::add_demands(std::vector<Demand>& demands) const {
  for (const Row& row : rows_) {
    ++demands[row.policy].rows;
    if (row.writer->next_row_finishes()) ++demands[row.policy].finishing;
  }
}

void GameGroup::begin_rows(std::vector<size_t>& counts) {
  for (Row& row : rows_) {
    row.index = counts[row.policy]++;
    const Arrival arrival = arrival_at(reply_.players[row.player], row.env);
    row.writer->begin_row(arrival, policies_[row.policy].batch, row.index);
    if (row.episode) row.writer->add_episode(*row.episode);
  }
}

void GameGroup::end_rows(const std::vector<int64_t>& policy_versions) {
  for (const Row& row : rows_) {
    const Policy& policy = policies_[row.policy];
    row.writer->end_row(policy.batch, row.index, policy_versions[row.policy]);
    char* array = &actions_[action_starts_[row.player]];
    for (const auto [offset, value_size] : policy.store->layout().action) {
      copy_leaf(array + (row.env * value_size), row.writer->last_row() + offset, value_size);
      array += padded(size() * value_size);
    }
  }
  send(actions_);
}

}  // namespace torchbeast
