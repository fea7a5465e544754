#include "pool/matchmaker.h"

#include <stdexcept>
#include <utility>

namespace torchbeast {

void Matchmaker::set_lineups(std::vector<Lineup> lineups) {
  const std::scoped_lock lock(mutex_);
  lineups_ = std::move(lineups);
}

Lineup Matchmaker::begin(int64_t env_id) {
  const std::scoped_lock lock(mutex_);
  if (lineups_.empty()) throw std::logic_error("a game began before there was a lineup");
  // Envs start at different lineups, so that all are in play at any time.
  const size_t turn = static_cast<size_t>(env_id) + games_of_env_[env_id]++;
  const Lineup& lineup = lineups_[turn % lineups_.size()];
  for (const size_t policy : lineup.policies) ++seats_of_policy_[policy];
  return lineup;
}

void Matchmaker::end(const Lineup& lineup, GameResult result) {
  const std::scoped_lock lock(mutex_);
  for (const size_t policy : lineup.policies) --seats_of_policy_[policy];
  result.lineup = lineup.id;
  if (results_.size() < kLimit) results_.push_back(std::move(result));
}

std::vector<GameResult> Matchmaker::take_results() {
  const std::scoped_lock lock(mutex_);
  return std::exchange(results_, {});
}

bool Matchmaker::is_playing(size_t policy) {
  const std::scoped_lock lock(mutex_);
  return seats_of_policy_[policy] > 0;
}

}  // namespace torchbeast
