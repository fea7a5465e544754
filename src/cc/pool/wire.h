// The bytes that a link carries, as docs/protocol.md describes them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "bytes.h"
#include "pool/row_layout.h"

namespace torchbeast {

// Every array on the wire is padded to a multiple of eight bytes.
constexpr size_t padded(size_t size) { return (size + 7) / 8 * 8; }

enum class EventKind : uint8_t { kEpisodes = 1, kFinalObservations = 2 };

struct Episode {
  double total_reward = 0;
  int64_t length = 0;
};

// One reply of a group. It points into the bytes that it was decoded from.
struct StepsReply {
  // An event that lists some of the group's envs.
  struct Event {
    std::vector<uint32_t> envs;       // Increasing.
    std::vector<const char*> arrays;  // Each has one value for each of `envs`.
  };

  // Throws LinkError unless `bytes` is a whole, well-formed reply.
  void decode(ConstBytes bytes, size_t num_envs, const Fields& observation_fields);

  Episode episode(size_t position) const;

  const char* reward = nullptr;
  const char* first = nullptr;
  const char* terminated = nullptr;
  const char* truncated = nullptr;
  std::vector<const char*> observation;
  Event episodes;
  Event final_observations;
};

}  // namespace torchbeast
