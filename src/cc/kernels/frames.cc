#include "kernels/frames.h"

#include <vector>

#include "kernels/instruction_sets.h"

namespace torchbeast {
namespace {

constexpr size_t kUsualStack = 4;

[[gnu::always_inline]] inline void interleave(const uint8_t* planes, size_t channels, size_t pixels,
                                              uint8_t* __restrict result) {
  for (size_t pixel = 0; pixel < pixels; ++pixel) {
    for (size_t channel = 0; channel < channels; ++channel) {
      result[(pixel * channels) + channel] = planes[(channel * pixels) + pixel];
    }
  }
}

[[gnu::always_inline]] inline void convert(const uint8_t* planes, size_t channels, size_t pixels,
                                           float divisor, uint8_t* __restrict bytes,
                                           float* __restrict result) {
  // Only with a constant count of channels is the loop vectorised.
  if (channels == kUsualStack) {
    interleave(planes, kUsualStack, pixels, bytes);
  } else {
    interleave(planes, channels, pixels, bytes);
  }
  for (size_t at = 0; at < channels * pixels; ++at) {
    result[at] = static_cast<float>(bytes[at]) / divisor;
  }
}

}  // namespace

void interleave_planes(const uint8_t* planes, size_t images, size_t channels, size_t pixels,
                       float divisor, float* result) {
  std::vector<uint8_t> bytes(channels * pixels);
  for (size_t start = 0; start < images * bytes.size(); start += bytes.size()) {
    vectorized([&](auto /*lanes*/) {
      convert(planes + start, channels, pixels, divisor, bytes.data(), result + start);
    });
  }
}

}  // namespace torchbeast
