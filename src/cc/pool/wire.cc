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

void read_event(Reader& reader, size_t count, size_t num_envs, const Fields& fields,
                StepsReply::Event& event) {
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

void read_replacements(Reader& reader, size_t count, size_t num_envs, StepsReply& reply) {
  read_event(reader, count, num_envs, {{0, sizeof(uint32_t)}}, reply.replacements);
  for (size_t position = 0; position < count; ++position) {
    if (reply.first[reply.replacements.envs[position]] == 0) {
      refuse("it has a replacement that was not reset");
    }
    const auto size = load<uint32_t>(reply.replacements.arrays[0] + (position * sizeof(uint32_t)));
    reply.reasons.emplace_back(reader.array(size, 1), size);
  }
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
  static const Fields episode_fields = {{0, sizeof(double)}, {0, sizeof(int64_t)}};

  const size_t num_envs = format.num_envs;
  Reader reader(bytes);
  reward = reader.array(num_envs, sizeof(float));
  first = reader.array(num_envs, 1);
  terminated = reader.array(num_envs, 1);
  truncated = reader.array(num_envs, 1);
  reader.arrays(num_envs, format.in_block, observation);
  read_older_frames(reader, format, *this);

  for (Event* event : {&episodes, &final_observations, &replacements}) event->envs.clear();
  reasons.clear();
  while (!reader.done()) {
    const EventHeader header = read_header(reader);
    if (header.is(EventKind::kEpisodes)) {
      read_event(reader, header.count, num_envs, episode_fields, episodes);
    } else if (header.is(EventKind::kFinalObservations)) {
      read_event(reader, header.count, num_envs, format.observation, final_observations);
    } else if (header.is(EventKind::kReplacements)) {
      read_replacements(reader, header.count, num_envs, *this);
    } else {
      refuse("it has an event of unknown kind " + std::to_string(header.kind));
    }
  }
  for (const uint32_t env : final_observations.envs) {
    if (first[env] == 0 || (terminated[env] == 0 && truncated[env] == 0)) {
      refuse("it has a final observation for an env that did not end and reset");
    }
  }
  for (size_t env = 0; env < num_envs; ++env) {
    if (!std::isfinite(load<float>(reward + (env * sizeof(float))))) {
      refuse("it has a reward that is NaN or infinite");
    }
  }
}

Episode StepsReply::episode(size_t position) const {
  return {load<double>(episodes.arrays[0] + (position * sizeof(double))),
          load<int64_t>(episodes.arrays[1] + (position * sizeof(int64_t)))};
}

}  // namespace torchbeast
