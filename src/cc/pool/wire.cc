#include "pool/wire.h"

#include <cmath>
#include <stdexcept>
#include <string>
#include <utility>

#include "links/link.h"

namespace torchbeast {
namespace {

[[noreturn]] void refuse(const std::string& what) {
  throw LinkError("the server's reply is malformed: " + what);
}

class Reader {
 public:
  explicit Reader(ConstBytes bytes) : rest_(bytes) {}

  bool done() const { return rest_.empty(); }

  const char* array(size_t count, size_t value_size) {
    const size_t size = padded(count * value_size);
    if (size > rest_.size()) refuse("it is cut short");
    const char* start = rest_.data();
    rest_.remove_prefix(size);
    return start;
  }

  void arrays(size_t count, const Fields& fields, std::vector<const char*>& starts) {
    starts.clear();
    for (const Field& field : fields) starts.push_back(array(count, field.size));
  }

 private:
  ConstBytes rest_;
};

void read_event(Reader& reader, size_t count, size_t num_envs, const Fields& fields, Event& event) {
  if (!event.envs.empty()) refuse("it has two events of one kind");
  const char* envs = reader.array(count, sizeof(uint32_t));
  for (size_t position = 0; position < count; ++position) {
    const auto env = load<uint32_t>(envs + (position * sizeof(uint32_t)));
    if (env >= num_envs || (position > 0 && env <= event.envs.back())) {
      refuse("an event's envs are not increasing positions in the group");
    }
    event.envs.push_back(env);
  }
  reader.arrays(count, fields, event.arrays);
}

struct EventHeader {
  uint32_t kind;
  uint32_t count;

  bool is(EventKind wanted) const { return kind == static_cast<uint32_t>(wanted); }
};

EventHeader read_header(Reader& reader) {
  return load<EventHeader>(reader.array(1, sizeof(EventHeader)));
}

void read_older_frames(Reader& reader, const ReplyFormat& format, StepsReply& reply) {
  reply.older_frames.resize(format.frame_stacks.size());
  for (size_t index = 0; index < format.frame_stacks.size(); ++index) {
    const FrameStack& stack = format.frame_stacks[index];
    const EventHeader header = read_header(reader);
    if (!header.is(EventKind::kOlderFrames)) refuse("it lacks the older frames of a stack");
    reply.older_frames[index].envs.clear();
    read_event(reader, header.count, format.num_envs,
               {{0, stack.outer * (stack.depth - 1) * stack.inner}}, reply.older_frames[index]);
  }
}

void read_block(Reader& reader, size_t num_envs, const Fields& leaves, Block& block) {
  block.reward = reader.array(num_envs, sizeof(float));
  block.first = reader.array(num_envs, 1);
  block.terminated = reader.array(num_envs, 1);
  block.truncated = reader.array(num_envs, 1);
  reader.arrays(num_envs, leaves, block.observation);
  for (size_t env = 0; env < num_envs; ++env) {
    if (!std::isfinite(load<float>(block.reward + (env * sizeof(float))))) {
      refuse("it has a reward that is NaN or infinite");
    }
  }
}

void read_episodes(Reader& reader, size_t count, size_t num_envs, Event& episodes) {
  static const Fields fields = {{0, sizeof(double)}, {0, sizeof(int64_t)}};
  read_event(reader, count, num_envs, fields, episodes);
}

void read_replacements(Reader& reader, size_t count, size_t num_envs, const char* is_reset,
                       Replacements& replacements) {
  read_event(reader, count, num_envs, {{0, sizeof(uint32_t)}}, replacements);
  replacements.reasons.clear();
  for (size_t position = 0; position < count; ++position) {
    if (is_reset[replacements.envs[position]] == 0) {
      refuse("it has a replacement that was not reset");
    }
    const auto size = load<uint32_t>(replacements.arrays[0] + (position * sizeof(uint32_t)));
    replacements.reasons.emplace_back(reader.array(size, 1), size);
  }
}

[[noreturn]] void refuse_unknown(const EventHeader& header) {
  refuse("it has an event of unknown kind " + std::to_string(header.kind));
}

}  // namespace

std::string options_event(const std::string& json) {
  constexpr uint32_t kOptionsKind = 1;  // Requests number their events apart from replies.
  std::string bytes(sizeof(EventHeader), '\0');
  store(bytes.data(), EventHeader{kOptionsKind, static_cast<uint32_t>(json.size())});
  bytes += json;
  bytes.resize(padded(bytes.size()));
  return bytes;
}

ReplyFormat::ReplyFormat(size_t group_size, Fields leaves, std::vector<FrameStack> stacks)
    : num_envs(group_size),
      observation(std::move(leaves)),
      in_block(observation),
      frame_stacks(std::move(stacks)) {
  size_t next_leaf = 0;
  for (const auto& [leaf, outer, depth, inner] : frame_stacks) {
    if (leaf < next_leaf || leaf >= observation.size() || depth < 2 ||
        observation[leaf].size == 0 || outer * depth * inner != observation[leaf].size) {
      throw std::invalid_argument("a frame stack does not fit its leaf");
    }
    in_block[leaf].size = outer * inner;
    next_leaf = leaf + 1;
  }
}

void StepsReply::decode(ConstBytes bytes, const ReplyFormat& format) {
  const size_t num_envs = format.num_envs;
  Reader reader(bytes);
  read_block(reader, num_envs, format.in_block, *this);
  read_older_frames(reader, format, *this);

  for (auto* envs : {&episodes.envs, &final_observations.envs, &replacements.envs}) envs->clear();
  while (!reader.done()) {
    const EventHeader header = read_header(reader);
    if (header.is(EventKind::kEpisodes)) {
      read_episodes(reader, header.count, num_envs, episodes);
    } else if (header.is(EventKind::kFinalObservations)) {
      read_event(reader, header.count, num_envs, format.observation, final_observations);
    } else if (header.is(EventKind::kReplacements)) {
      read_replacements(reader, header.count, num_envs, first, replacements);
    } else {
      refuse_unknown(header);
    }
  }
  for (const uint32_t env : final_observations.envs) {
    if (first[env] == 0 || (terminated[env] == 0 && truncated[env] == 0)) {
      refuse("it has a final observation for an env that did not end and reset");
    }
  }
}

void GamesReply::decode(ConstBytes bytes, size_t num_envs, const std::vector<Fields>& leaves) {
  Reader reader(bytes);
  begins = reader.array(num_envs, 1);
  players.resize(leaves.size());
  for (size_t player = 0; player < leaves.size(); ++player) {
    players[player].has_row = reader.array(num_envs, 1);
    read_block(reader, num_envs, leaves[player], players[player]);
  }

  for (auto* envs : {&episodes.envs, &games.envs, &replacements.envs}) envs->clear();
  while (!reader.done()) {
    const EventHeader header = read_header(reader);
    if (header.is(EventKind::kEpisodes)) {
      read_episodes(reader, header.count, leaves.size() * num_envs, episodes);
    } else if (header.is(EventKind::kGames)) {
      const Fields fields = {{0, leaves.size() * sizeof(double)}, {0, sizeof(int64_t)}, {0, 1}};
      read_event(reader, header.count, num_envs, fields, games);
    } else if (header.is(EventKind::kReplacements)) {
      read_replacements(reader, header.count, num_envs, begins, replacements);
    } else {
      refuse_unknown(header);
    }
  }
}

Episode episode_at(const Event& episodes, size_t position) {
  return {load<double>(episodes.arrays[0] + (position * sizeof(double))),
          load<int64_t>(episodes.arrays[1] + (position * sizeof(int64_t)))};
}

}  // namespace torchbeast
