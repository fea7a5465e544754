// What follows a layer. A `width` is a multiple of kLanes, except under kNone.
#pragma once

#include <cstddef>
#include <cstdint>

namespace torchbeast {

// kNormalizedRelu is torch's layer_norm, with no parameters, and then relu.
enum class Activation : uint8_t { kNone, kTanh, kRelu, kNormalizedRelu };

// Overwrites `values` [rows, width].
void activate(Activation activation, float* values, size_t rows, size_t width);

// Overwrites one row that went into a relu with its gradient, given that of what came out.
void undo_relu(bool is_normalized, float* values, const float* gradient, size_t width);

}  // namespace torchbeast
