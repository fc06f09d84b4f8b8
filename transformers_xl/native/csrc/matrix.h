// The weights of a linear layer, read in place.
#pragma once

#include "simd.h"

struct Matrix {
  void* weight;  // [outputs, inputs], or [inputs, outputs] if `is_transposed`. Contiguous.
  Dtype dtype;
  Size is_transposed, inputs, outputs;
  const float* bias;      // [outputs], or null.
  const float* scales;    // [outputs] for int8: the float value of an integer step.
  const float* row_sums;  // [outputs] for int8: the float sum of each row of weights.
};

struct LinearArguments {
  Matrix matrix;
  const float* input;  // [rows, inputs]
  float* output;       // [rows, outputs]
  Size rows;
};

// How far ahead the weights are prefetched. A core's own prefetcher stops at the end of each page.
constexpr Size PREFETCH_BYTES = 2048;

inline void prefetch_ahead(const void* address, Size bytes = PREFETCH_BYTES) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(address) + bytes), 0, 2);
}
