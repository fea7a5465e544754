// Muon's orthogonalisation, as in learning/optimizers.py.
#pragma once

#include <array>
#include <cstddef>

namespace torchbeast {

struct NewtonSchulz {
  std::array<float, 3> coefficients{};  // Of the first, third and fifth powers.
  size_t rounds = 0;
  float negligible = 0;  // A value that is no larger, at a norm of 1, is taken for zero.

  // `matrix` and `result` are [height, width].
  void apply(const float* matrix, size_t height, size_t width, float* result) const;
};

}  // namespace torchbeast
