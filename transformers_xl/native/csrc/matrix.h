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
  void *input, *output;             // [rows, inputs] and [rows, outputs]
  Dtype input_dtype, output_dtype;  // Only `many_rows_linear` takes bfloat16, with float weights.
  Size rows;
};
