#pragma once

#include <cstddef>
#include <memory>
#include <vector>

#include "pool/column_writer.h"
#include "pool/rollout_store.h"

namespace torchbeast {

// What the pool has for each policy that acts: its own part of every batch, and its own columns.
struct Policy {
  std::shared_ptr<RolloutStore> store;
  BatchArrays batch;
  // Those that it may play, or none if the envs have no players. With players, the last leaf of
  // an observation is the player's number, int64, which the pool fills in.
  std::vector<size_t> players;
};
using Policies = std::vector<Policy>;

}  // namespace torchbeast
