// What follows a layer's product: a layer norm, and an activation.
#pragma once

#include <cstddef>
#include <cstdint>

namespace torchbeast {

// kNormalizedRelu is torch's layer_norm, with no parameters, and then relu. Only maps take it.
enum class Activation : uint8_t { kNone, kTanh, kRelu, kNormalizedRelu };

// Overwrites `values` [rows, width]. Under kNormalizedRelu, `width` is a multiple of kLanes.
// The tanh is within 3e-7 of the true one.
void activate(Activation activation, float* values, size_t rows, size_t width);

// Carries `gradient` back through a tanh or a relu that gave `result`.
void undo_activation(Activation activation, const float* result, float* gradient, size_t count);

// Overwrites one row that went into a relu with its gradient, given that of what came out.
void undo_relu(bool is_normalized, float* values, const float* gradient, size_t width);

// A layer norm of rows that have `width` values, and then zeros up to `stride`.
struct LayerNorm {
  size_t width = 0;
  size_t stride = 0;  // A multiple of kLanes. The next three have this many values.
  const float* is_used = nullptr;
  const float* gain = nullptr;
  const float* shift = nullptr;
  float epsilon = 0;

  // Overwrites `values`, and keeps in `kept` [rows * (stride + 1)] what `undo` needs.
  void apply(float* values, size_t rows, float* kept) const;

  // Overwrites `gradient`, and adds to `of_gain` and `of_shift`.
  void undo(const float* kept, size_t rows, float* gradient, float* of_gain, float* of_shift) const;
};

}  // namespace torchbeast
