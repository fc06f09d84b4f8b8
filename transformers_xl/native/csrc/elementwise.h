// An activation and dropout in one pass over a matrix, forward and backward.
#pragma once

#include "functions.h"
#include "threads.h"

struct ElementwiseArguments {
  const float* input;            // [rows, width]
  const float* output_gradient;  // Set for the backward pass.
  float* result;                 // The output, or the input's gradient.
  Size rows, width;
  Size has_activation;
  Activation activation;
  Dropout dropout;
};

inline void elementwise(const ElementwiseArguments& arguments, Size threads) {
  const ElementwiseArguments call =
      arguments;  // A copy cannot be changed by the stores below, which helps the compiler.
  in_parallel(threads, [&call](Thread thread) {
    const auto [begin, end] = thread.share(call.rows);
    for (Size row = begin; row < end; row++) {
      const DropoutRow dropout(call.dropout, row);
      for (Size column = 0; column < call.width; column += WIDTH) {
        const Size at = row * call.width + column, count = call.width - column;
        Floats value = load(call.input + at, count);
        if (call.has_activation && call.output_gradient) {
          const Gate gate = gate_of(call.activation, value);
          value = (gate.value + value * gate.derivative) * load(call.output_gradient + at, count);
        } else if (call.has_activation) {
          value *= gate_of(call.activation, value).value;
        }
        store(call.result + at, dropout.threshold ? value * dropout.factors(column) : value, count);
      }
    }
  });
}
