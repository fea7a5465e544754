// Views of memory that someone else owns.
#pragma once

#include <cstddef>
#include <cstdint>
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

// Most leaves are one number, for which a call to memcpy costs more than the copy.
inline void copy_leaf(char* target, const char* source, size_t size) {
  if (size == 1) {
    *target = *source;
  } else if (size == sizeof(uint32_t)) {
    store(target, load<uint32_t>(source));
  } else if (size == sizeof(uint64_t)) {
    store(target, load<uint64_t>(source));
  } else {
    std::memcpy(target, source, size);
  }
}

}  // namespace torchbeast
