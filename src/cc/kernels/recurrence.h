// One layer of torch's GRU or LSTM over time, with its state reset at the starts of episodes.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/vectors.h"

namespace torchbeast {

enum class Cell : uint8_t { kGru, kLstm };

// The gates of a cell, and the vectors of its state: h, and an LSTM's c.
constexpr size_t gates_of(Cell cell) { return cell == Cell::kGru ? 3 : 4; }
constexpr size_t states_of(Cell cell) { return cell == Cell::kGru ? 1 : 2; }

// What a cell does with its input, or with h. Or the gradient of that.
template <typename Float>
struct Affine {
  Float* weight = nullptr;  // [gates * size, inputs or size]
  Float* bias = nullptr;    // [gates * size]
};

struct Sequences {
  size_t length = 0;             // T
  size_t width = 0;              // B
  const float* input = nullptr;  // [T, B, inputs]
  const bool* first = nullptr;   // [T, B]
};

// Any threads may share one.
class Recurrence {
 public:
  // Copies the parameters.
  Recurrence(Cell cell, size_t inputs, size_t size, Affine<const float> of_input,
             Affine<const float> of_state);

  Cell cell() const { return cell_; }
  size_t inputs() const { return of_input_.inputs; }
  size_t size() const { return size_; }
  // The floats that `apply` must keep of so many rows for `gradients`.
  size_t kept_size(size_t rows) const { return rows * kept_stride(); }

  // From `state` [states, B, size] and `initial` [states, size]. The `result` is
  // [T + states - 1, B, size]: h after each row, and then an LSTM's last c. `kept` may be null.
  void apply(const Sequences& in, const float* state, const float* initial, float* result,
             float* kept) const;

  // From that of the result. `by_input` and `by_state` have the shapes of those.
  void gradients(const Sequences& in, const float* kept, const float* of_result, float* by_input,
                 float* by_state, Affine<float> of_input, Affine<float> of_state) const;

 private:
  // An Affine whose gates each have `stride_` outputs, of which those past the size are zero.
  struct Packed {
    size_t inputs = 0;
    AlignedFloats by_input;  // [inputs, gates * stride]
    AlignedFloats bias;
  };
  class Backward;

  // A kept row has the state before it, and then what the gates gave.
  size_t kept_stride() const { return state_width() + (4 * stride_); }
  size_t state_width() const { return states_of(cell_) * stride_; }
  size_t gates_width() const { return gates_of(cell_) * stride_; }
  // Each stride is from one vector of a state to the next.
  void copy_state(const float* source, size_t source_stride, float* target,
                  size_t target_stride) const;
  Packed pack(Affine<const float> given, size_t inputs) const;
  void project(const Packed& packed, const float* rows, size_t stride, size_t count,
               float* sums) const;

  Cell cell_;
  size_t size_, stride_;
  Packed of_input_, of_state_;
};

}  // namespace torchbeast
