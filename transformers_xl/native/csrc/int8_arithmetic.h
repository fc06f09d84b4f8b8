// A token's inputs become 256 levels between their minimum and maximum. Those are multiplied with int8 weights exactly.
#pragma once

#include "matrix.h"
#include "products.h"

struct Levels {
  float low, step;  // An input is about `low + level * step`.
};

// Writes `levels` up to the next multiple of 4 * WIDTH, with zeros after the inputs.
inline Levels quantise(const float* input, Size count, int8_t* levels) {
  Floats lows = splat(input[0]), highs = lows;
  Ints is_nan{};
  auto include = [&](Floats values) {
    lows = minimum(lows, values), highs = maximum(highs, values), is_nan |= values != values;
  };
  const Size whole = count / WIDTH * WIDTH;
  for (Size at = 0; at < whole; at += WIDTH) prefetch_ahead(input + at), include(load(input + at));
  for (Size at = whole; at < count; at++) include(splat(input[at]));
  const float low = -largest(-lows), span = sum(is_nan) ? NAN : largest(highs) - low;
  const float per_unit = span > 1e-30f ? 255 / span : 0;
  const int offset = IS_ARM && HAS_INT8_DOT ? 128 : 0;  // That makes the levels signed.
  for (Size at = 0; at < count; at += WIDTH) {
    // Adding 2^23 rounds to the nearest integer, and leaves that in the low byte.
    narrow(levels + at, (Ints((load(input + at, count - at) - low) * per_unit + 8388608.f) - offset) & 255);
  }
  std::fill(levels + count, levels + round_up(count, 4 * WIDTH), 0);
  return {low + offset * (span / 255), span / 255};
}

// One token's outputs from number `first` on, given their integer sums. Both int8 kernels end here, so a token gets the
// same result in any batch. Each product feeds a sum of its own, which leaves the compiler one way to fuse them.
inline Floats dequantised(const Matrix& matrix, Levels levels, Floats sums, Size first) {
  auto part = [&](const float* by_output) { return load(by_output + first, matrix.outputs - first); };
  const Floats offset = part(matrix.row_sums) * levels.low + (matrix.bias ? part(matrix.bias) : Floats{});
  return sums * (part(matrix.scales) * levels.step) + offset;
}
