#include "pool/row_layout.h"

#include <cstdint>
#include <initializer_list>
#include <stdexcept>
#include <string>

namespace torchbeast {
namespace {

Field append(size_t& record_size, size_t size) {
  const Field field{record_size, size};
  record_size += size;
  return field;
}

Fields append(size_t& record_size, const std::vector<size_t>& sizes) {
  Fields fields;
  fields.reserve(sizes.size());
  for (const size_t size : sizes) fields.push_back(append(record_size, size));
  return fields;
}

Fields join(std::initializer_list<Fields> parts) {
  Fields fields;
  for (const Fields& part : parts) fields.insert(fields.end(), part.begin(), part.end());
  return fields;
}

}  // namespace

RowLayout::RowLayout(const LeafSizes& sizes) {
  observation = append(row_size, sizes.observation);
  last_action = append(row_size, sizes.action);
  reward = append(row_size, sizeof(float));
  first = append(row_size, sizeof(bool));
  action = append(row_size, sizes.action);
  log_prob = append(row_size, sizeof(float));
  extras = append(row_size, sizes.extras);
  policy_version = append(row_size, sizeof(int64_t));
  terminated = append(row_size, sizeof(bool));
  valid = append(row_size, sizeof(bool));
  step = join({observation, last_action, {reward, first}});
  answer = join({action, {log_prob}, extras});
  state = append(state_size, sizes.state);
}

void unpack(const Fields& fields, const char* record, const MutableBytes* arrays, size_t index) {
  for (size_t leaf = 0; leaf < fields.size(); ++leaf) {
    const auto [offset, size] = fields[leaf];
    copy_leaf(arrays[leaf].data + (index * size), record + offset, size);
  }
}

void pack(const Fields& fields, char* record, const MutableBytes* arrays, size_t index) {
  for (size_t leaf = 0; leaf < fields.size(); ++leaf) {
    const auto [offset, size] = fields[leaf];
    copy_leaf(record + offset, arrays[leaf].data + (index * size), size);
  }
}

void check_arrays(const Fields& fields, const std::vector<MutableBytes>& arrays, size_t count) {
  if (arrays.size() != fields.size()) {
    throw std::invalid_argument("expected " + std::to_string(fields.size()) + " arrays, got " +
                                std::to_string(arrays.size()));
  }
  for (size_t leaf = 0; leaf < fields.size(); ++leaf) {
    if (arrays[leaf].size != count * fields[leaf].size) {
      throw std::invalid_argument("expected an array of " +
                                  std::to_string(count * fields[leaf].size) + " bytes, got " +
                                  std::to_string(arrays[leaf].size));
    }
  }
}

}  // namespace torchbeast
