#pragma once

#include <cstddef>
#include <vector>

#include "bytes.h"

namespace torchbeast {

// The pool knows no dtypes or nests: only the bytes that one env has in each leaf.
struct LeafSizes {
  std::vector<size_t> observation;
  std::vector<size_t> action;
  std::vector<size_t> extras;
  std::vector<size_t> state;
};

// One leaf's place in a packed record.
struct Field {
  size_t offset = 0;
  size_t size = 0;
};
using Fields = std::vector<Field>;

// Where each leaf lies in one env's row, and in its recurrent state.
struct RowLayout {
  explicit RowLayout(const LeafSizes& sizes);

  Fields observation;
  Fields last_action;
  Field reward;  // float32
  Field first;   // bool

  Fields action;
  Field log_prob;  // float32
  Fields extras;
  Field policy_version;  // int64

  // These two describe the step that led to the row.
  Field terminated;  // bool
  Field valid;       // bool

  Fields step;    // What the agent is shown: observation to first.
  Fields answer;  // What it returns: action to extras.
  size_t row_size = 0;

  Fields state;
  size_t state_size = 0;
};

// Copy the fields of a record to, or from, position `index` of one array each.
void unpack(const Fields& fields, const char* record, const MutableBytes* arrays, size_t index);
void pack(const Fields& fields, char* record, const MutableBytes* arrays, size_t index);

// Throws std::invalid_argument unless each array holds `count` values of its field.
void check_arrays(const Fields& fields, const std::vector<MutableBytes>& arrays, size_t count);

}  // namespace torchbeast
