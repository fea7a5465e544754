#include "pool/wire.h"

#include <string>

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

}  // namespace

void StepsReply::decode(ConstBytes bytes, size_t num_envs, const Fields& observation_fields) {
  static const Fields episode_fields = {{0, sizeof(double)}, {0, sizeof(int64_t)}};

  Reader reader(bytes);
  reward = reader.array(num_envs, sizeof(float));
  first = reader.array(num_envs, 1);
  terminated = reader.array(num_envs, 1);
  truncated = reader.array(num_envs, 1);
  reader.arrays(num_envs, observation_fields, observation);

  episodes.envs.clear();
  final_observations.envs.clear();
  while (!reader.done()) {
    const char* header = reader.array(2, sizeof(uint32_t));
    const auto kind = load<uint32_t>(header);
    const auto count = load<uint32_t>(header + sizeof(uint32_t));
    if (kind == static_cast<uint32_t>(EventKind::kEpisodes)) {
      read_event(reader, count, num_envs, episode_fields, episodes);
    } else if (kind == static_cast<uint32_t>(EventKind::kFinalObservations)) {
      read_event(reader, count, num_envs, observation_fields, final_observations);
    } else {
      refuse("it has an event of unknown kind " + std::to_string(kind));
    }
  }
  for (const uint32_t env : final_observations.envs) {
    if (first[env] == 0 || (terminated[env] == 0 && truncated[env] == 0)) {
      refuse("it has a final observation for an env that did not end and reset");
    }
  }
}

Episode StepsReply::episode(size_t position) const {
  return {load<double>(episodes.arrays[0] + (position * sizeof(double))),
          load<int64_t>(episodes.arrays[1] + (position * sizeof(int64_t)))};
}

}  // namespace torchbeast
