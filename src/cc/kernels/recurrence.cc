#include "kernels/recurrence.h"

#include <algorithm>

#include "kernels/exponential.h"
#include "kernels/instruction_sets.h"
#include "kernels/products.h"

namespace torchbeast {
namespace {

// In the next four, each gate and each vector of a state has `n` values. `x` and `h` are the sums
// from the input and from h. One loop has few arrays, or the compiler would not vectorise it.

// `gates` gets the reset, the update, the candidate, and h's sum for the candidate.
[[gnu::always_inline]] inline void step_gru(size_t n, const float* x, const float* h, float* gates,
                                            float* state) {
  const float* reset = gates;
  const float* update = gates + n;
  float* candidate = gates + (2 * n);
  for (size_t at = 0; at < 2 * n; ++at) gates[at] = quick_sigmoid(x[at] + h[at]);
  std::copy_n(h + (2 * n), n, gates + (3 * n));
  for (size_t at = 0; at < n; ++at) {
    candidate[at] = quick_tanh(x[(2 * n) + at] + (reset[at] * h[(2 * n) + at]));
  }
  for (size_t at = 0; at < n; ++at) {
    state[at] = candidate[at] + (update[at] * (state[at] - candidate[at]));
  }
}

[[gnu::always_inline]] inline void step_lstm(size_t n, const float* x, const float* h, float* gates,
                                             float* state) {
  const float* input = gates;
  const float* forget = gates + n;
  const float* fresh = gates + (2 * n);
  const float* output = gates + (3 * n);
  float* c = state + n;
  for (size_t at = 0; at < 2 * n; ++at) gates[at] = quick_sigmoid(x[at] + h[at]);
  for (size_t at = 2 * n; at < 3 * n; ++at) gates[at] = quick_tanh(x[at] + h[at]);
  for (size_t at = 3 * n; at < 4 * n; ++at) gates[at] = quick_sigmoid(x[at] + h[at]);
  for (size_t at = 0; at < n; ++at) c[at] = (forget[at] * c[at]) + (input[at] * fresh[at]);
  for (size_t at = 0; at < n; ++at) state[at] = output[at] * quick_tanh(c[at]);
}

// `slope` is by the state after the row. It becomes that by the state before, but for h's product.
[[gnu::always_inline]] inline void undo_gru(size_t n, const float* kept, float* slope, float* x,
                                            float* h) {
  const float* before = kept;
  const float* reset = kept + n;
  const float* update = kept + (2 * n);
  const float* candidate = kept + (3 * n);
  const float* sum = kept + (4 * n);
  float* by_candidate = x + (2 * n);
  for (size_t at = 0; at < n; ++at) {
    by_candidate[at] = slope[at] * (1 - update[at]) * (1 - (candidate[at] * candidate[at]));
  }
  for (size_t at = 0; at < n; ++at)
    x[at] = by_candidate[at] * sum[at] * reset[at] * (1 - reset[at]);
  for (size_t at = 0; at < n; ++at) {
    x[n + at] = slope[at] * (before[at] - candidate[at]) * update[at] * (1 - update[at]);
  }
  std::copy_n(x, 2 * n, h);
  for (size_t at = 0; at < n; ++at) h[(2 * n) + at] = by_candidate[at] * reset[at];
  for (size_t at = 0; at < n; ++at) slope[at] *= update[at];
}

[[gnu::always_inline]] inline void undo_lstm(size_t n, const float* kept, float* slope, float* x,
                                             float* h) {
  const float* c = kept + n;
  const float* input = kept + (2 * n);
  const float* forget = kept + (3 * n);
  const float* fresh = kept + (4 * n);
  const float* output = kept + (5 * n);
  float* by_c = slope + n;
  float* shown = h;
  for (size_t at = 0; at < n; ++at) {
    shown[at] = quick_tanh((forget[at] * c[at]) + (input[at] * fresh[at]));
  }
  for (size_t at = 0; at < n; ++at) {
    by_c[at] += slope[at] * output[at] * (1 - (shown[at] * shown[at]));
  }
  for (size_t at = 0; at < n; ++at) x[at] = by_c[at] * fresh[at] * input[at] * (1 - input[at]);
  for (size_t at = 0; at < n; ++at) x[n + at] = by_c[at] * c[at] * forget[at] * (1 - forget[at]);
  for (size_t at = 0; at < n; ++at) {
    x[(2 * n) + at] = by_c[at] * input[at] * (1 - (fresh[at] * fresh[at]));
  }
  for (size_t at = 0; at < n; ++at) {
    x[(3 * n) + at] = slope[at] * shown[at] * output[at] * (1 - output[at]);
  }
  std::copy_n(x, 4 * n, h);
  for (size_t at = 0; at < n; ++at) by_c[at] *= forget[at];
  std::fill_n(slope, n, 0.0F);
}

void step(Cell cell, size_t n, const float* x, const float* h, float* gates, float* state) {
  vectorized([=](auto /*lanes*/) {
    if (cell == Cell::kGru) {
      step_gru(n, x, h, gates, state);
    } else {
      step_lstm(n, x, h, gates, state);
    }
  });
}

void undo_step(Cell cell, size_t n, const float* kept, float* slope, float* x, float* h) {
  vectorized([=](auto /*lanes*/) {
    if (cell == Cell::kGru) {
      undo_gru(n, kept, slope, x, h);
    } else {
      undo_lstm(n, kept, slope, x, h);
    }
  });
}

void add(const float* values, size_t count, float* sums) {
  vectorized([=](auto /*lanes*/) {
    for (size_t at = 0; at < count; ++at) sums[at] += values[at];
  });
}

}  // namespace

// The way back through one product, for a block of rows at a time.
class Recurrence::Backward {
 public:
  Backward(const Recurrence& layer, const Packed& packed)
      : layer_(layer),
        inputs_(packed.inputs),
        outputs_(layer.gates_width()),
        by_output_(outputs_ * tiled_width(inputs_)),
        slopes_(kBlock * outputs_),
        by_rows_(kBlock * tiled_width(inputs_)),
        of_weight_(inputs_ * outputs_),
        of_bias_(outputs_) {
    transpose(packed.by_input.data(), inputs_, outputs_, outputs_, by_output_.data(),
              tiled_width(inputs_));
  }

  // By the product's sums, which the caller writes.
  float* slope(size_t row) { return slopes_.data() + (row * outputs_); }
  // After `undo`, by its input.
  const float* by_row(size_t row) const { return by_rows_.data() + (row * tiled_width(inputs_)); }

  void undo(const float* rows, size_t stride, size_t count) {
    write_deep_product({count, outputs_, tiled_width(inputs_), slopes_.data(), outputs_, 1,
                        by_output_.data(), by_rows_.data()},
                       nullptr);
    add_product({inputs_, count, outputs_, rows, 1, stride, slopes_.data(), of_weight_.data()});
    for (size_t row = 0; row < count; ++row) add(slope(row), outputs_, of_bias_.data());
  }

  void write(Affine<float> out) const {
    const size_t size = layer_.size_;
    for (size_t gate = 0; gate < gates_of(layer_.cell_); ++gate) {
      const size_t start = gate * layer_.stride_;
      transpose(of_weight_.data() + start, inputs_, size, outputs_,
                out.weight + (gate * size * inputs_), inputs_);
      std::copy_n(of_bias_.data() + start, size, out.bias + (gate * size));
    }
  }

 private:
  const Recurrence& layer_;
  size_t inputs_, outputs_;
  AlignedFloats by_output_, slopes_, by_rows_, of_weight_, of_bias_;
};

Recurrence::Recurrence(Cell cell, size_t inputs, size_t size, Affine<const float> of_input,
                       Affine<const float> of_state)
    : cell_(cell),
      size_(size),
      stride_(tiled_width(size)),
      of_input_(pack(of_input, inputs)),
      of_state_(pack(of_state, size)) {}

Recurrence::Packed Recurrence::pack(Affine<const float> given, size_t inputs) const {
  Packed packed{inputs, AlignedFloats(inputs * gates_width()), AlignedFloats(gates_width())};
  for (size_t gate = 0; gate < gates_of(cell_); ++gate) {
    transpose(given.weight + (gate * size_ * inputs), size_, inputs, inputs,
              packed.by_input.data() + (gate * stride_), gates_width());
    std::copy_n(given.bias + (gate * size_), size_, packed.bias.data() + (gate * stride_));
  }
  return packed;
}

void Recurrence::project(const Packed& packed, const float* rows, size_t stride, size_t count,
                         float* sums) const {
  write_deep_product(
      {count, packed.inputs, gates_width(), rows, stride, 1, packed.by_input.data(), sums},
      packed.bias.data());
}

void Recurrence::apply(const Sequences& in, const float* state, const float* initial, float* result,
                       float* kept) const {
  const size_t plane = in.width * size_;
  AlignedFloats states(kBlock * state_width());
  AlignedFloats x(kBlock * gates_width());
  AlignedFloats h(x.size());
  AlignedFloats unkept(kept_stride());
  for (size_t left = 0; left < in.width; left += kBlock) {
    const size_t count = std::min(kBlock, in.width - left);
    for (size_t row = 0; row < count; ++row) {
      copy_state(state + ((left + row) * size_), plane, &states[row * state_width()], stride_);
    }
    for (size_t top = left; top < in.length * in.width; top += in.width) {
      for (size_t row = 0; row < count; ++row) {
        if (in.first[top + row]) copy_state(initial, size_, &states[row * state_width()], stride_);
      }
      project(of_input_, in.input + (top * inputs()), inputs(), count, x.data());
      project(of_state_, states.data(), state_width(), count, h.data());
      for (size_t row = 0; row < count; ++row) {
        float* own = &states[row * state_width()];
        float* of_row = kept == nullptr ? unkept.data() : kept + ((top + row) * kept_stride());
        float* gates = std::copy_n(own, state_width(), of_row);
        step(cell_, stride_, &x[row * gates_width()], &h[row * gates_width()], gates, own);
        std::copy_n(own, size_, result + ((top + row) * size_));
      }
    }
    for (size_t row = 0; row < count && cell_ == Cell::kLstm; ++row) {
      std::copy_n(&states[(row * state_width()) + stride_], size_,
                  result + (in.length * plane) + ((left + row) * size_));
    }
  }
}

void Recurrence::gradients(const Sequences& in, const float* kept, const float* of_result,
                           float* by_input, float* by_state, Affine<float> of_input,
                           Affine<float> of_state) const {
  const size_t plane = in.width * size_;
  Backward x(*this, of_input_);
  Backward h(*this, of_state_);
  for (size_t left = 0; left < in.width; left += kBlock) {
    const size_t count = std::min(kBlock, in.width - left);
    AlignedFloats slopes(count * state_width());
    for (size_t row = 0; row < count && cell_ == Cell::kLstm; ++row) {
      std::copy_n(of_result + (in.length * plane) + ((left + row) * size_), size_,
                  &slopes[(row * state_width()) + stride_]);
    }
    for (size_t time = in.length; time-- > 0;) {
      const size_t top = (time * in.width) + left;
      for (size_t row = 0; row < count; ++row) {
        float* own = &slopes[row * state_width()];
        add(of_result + ((top + row) * size_), size_, own);
        const float* of_row = kept + ((top + row) * kept_stride());
        undo_step(cell_, stride_, of_row, own, x.slope(row), h.slope(row));
      }
      x.undo(in.input + (top * inputs()), inputs(), count);
      h.undo(kept + (top * kept_stride()), kept_stride(), count);
      for (size_t row = 0; row < count; ++row) {
        std::copy_n(x.by_row(row), inputs(), by_input + ((top + row) * inputs()));
        float* own = &slopes[row * state_width()];
        add(h.by_row(row), size_, own);
        if (in.first[top + row]) std::fill_n(own, state_width(), 0.0F);
      }
    }
    for (size_t row = 0; row < count; ++row) {
      copy_state(&slopes[row * state_width()], stride_, by_state + ((left + row) * size_), plane);
    }
  }
  x.write(of_input);
  h.write(of_state);
}

void Recurrence::copy_state(const float* source, size_t source_stride, float* target,
                            size_t target_stride) const {
  for (size_t part = 0; part < states_of(cell_); ++part) {
    std::copy_n(source + (part * source_stride), size_, target + (part * target_stride));
  }
}

}  // namespace torchbeast
