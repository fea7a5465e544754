#pragma once

#include <cstddef>
#include <cstdint>

namespace torchbeast {

// Writes `planes` [images, channels, pixels] / `divisor` to `result` [images, pixels, channels].
void interleave_planes(const uint8_t* planes, size_t images, size_t channels, size_t pixels,
                       float divisor, float* result);

}  // namespace torchbeast
