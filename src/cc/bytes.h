// Views of memory that someone else owns.
#pragma once

#include <cstddef>
#include <cstring>
#include <string_view>

namespace torchbeast {

using ConstBytes = std::string_view;

struct MutableBytes {
  char* data = nullptr;
  size_t size = 0;
};

// Rows are packed and a peer's bytes may lie anywhere, so nothing is assumed
// about alignment.
template <typename T>
T load(const char* source) {
  T value;
  std::memcpy(&value, source, sizeof(T));
  return value;
}

template <typename T>
void store(char* target, T value) {
  std::memcpy(target, &value, sizeof(T));
}

}  // namespace torchbeast
