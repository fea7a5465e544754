// The bytes that a link carries, as docs/protocol.md describes them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "bytes.h"
#include "pool/row_layout.h"

namespace torchbeast {

// Every array on the wire is padded to a multiple of eight bytes.
constexpr size_t padded(size_t size) { return (size + 7) / 8 * 8; }

enum class EventKind : uint8_t {
  kEpisodes = 1,
  kFinalObservations = 2,
  kOlderFrames = 3,
  kReplacements = 4,
  kGames = 5,
};

// A leaf of the observation, seen as bytes [outer, depth, inner], whose `depth`
// frames move up by one at most steps. Replies carry only the newest.
struct FrameStack {
  size_t leaf = 0;
  size_t outer = 0;
  size_t depth = 0;
  size_t inner = 0;
};

// What the handshake settled about a group's replies.
struct ReplyFormat {
  // Throws std::invalid_argument unless `stacks` are in order and fit their leaves.
  ReplyFormat(size_t group_size, Fields leaves, std::vector<FrameStack> stacks = {});

  size_t num_envs;
  Fields observation;
  Fields in_block;  // The same, with one frame of each stack.
  std::vector<FrameStack> frame_stacks;
};

// The one event that may follow a group's actions.
std::string options_event(const std::string& json);

struct Episode {
  double total_reward = 0;
  int64_t length = 0;
  size_t column = 0;  // Set once it is in a rollout.
};

// What follows points into the bytes that it was decoded from.

// An event that lists some of the group's envs.
struct Event {
  std::vector<uint32_t> envs;       // Increasing.
  std::vector<const char*> arrays;  // Each has one value for each of `envs`.
};

struct Replacements : Event {
  std::vector<ConstBytes> reasons;  // One for each of `envs`.
};

Episode episode_at(const Event& episodes, size_t position);

// One value for each env, in each array.
struct Block {
  const char* reward = nullptr;
  const char* first = nullptr;
  const char* terminated = nullptr;
  const char* truncated = nullptr;
  std::vector<const char*> observation;
};

// One reply of a group of single-agent envs.
struct StepsReply : Block {
  // Throws LinkError unless `bytes` is a whole, well-formed reply.
  void decode(ConstBytes bytes, const ReplyFormat& format);

  Event episodes;
  Event final_observations;
  std::vector<Event> older_frames;  // One for each stack.
  Replacements replacements;
};

// One reply of a group of envs with players.
struct GamesReply {
  struct Player : Block {
    const char* has_row = nullptr;
  };

  // Takes the leaves of each player. Throws LinkError unless `bytes` is a whole, well-formed reply.
  void decode(ConstBytes bytes, size_t num_envs, const std::vector<Fields>& leaves);

  const char* begins = nullptr;  // Whether each env has begun a game.
  std::vector<Player> players;
  Event episodes;  // Its `envs` are seats: the player times the number of envs, plus the env.
  Event games;
  Replacements replacements;
};

}  // namespace torchbeast
