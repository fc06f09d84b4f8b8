// Single passes over a tensor: dropout, and an activation in place.
#pragma once

#include "functions.h"
#include "threads.h"

// Below this many elements, waking other threads takes longer than the work.
constexpr Size MIN_PARALLEL_ELEMENTS = 1 << 14;

struct DropoutArguments {
  const float* input;  // [rows, width]
  float* output;
  Size rows, width;
  Dropout dropout;
};

inline void drop(const DropoutArguments& call, Size threads) {
  in_parallel(call.rows * call.width < MIN_PARALLEL_ELEMENTS ? 1 : threads, [&](Thread thread) {
    const auto [input, output, rows, width, dropout] = call;
    const Range own = thread.share(rows);
    for (Size row = own.begin; row < own.end; row++) {
      const DropoutRow draws(dropout, row);
      for (Size column = 0, at = row * width; column < width; column += WIDTH, at += WIDTH) {
        store(output + at, load(input + at, width - column) * draws.factors(column), width - column);
      }
    }
  });
}

struct ActivationArguments {
  void* values;
  Dtype dtype;
  Size count;
  Activation activation;
};

template <class Element>
void activate_range(Activation activation, Element* values, Range range) {
  for (Size at = range.begin; at < range.end; at += WIDTH) {
    store(values + at, activated(activation, load(values + at, range.end - at)), range.end - at);
  }
}

inline void activate(const ActivationArguments& call, Size threads) {
  in_parallel(call.count < MIN_PARALLEL_ELEMENTS ? 1 : threads, [&](Thread thread) {
    const Range own = thread.share(call.count, WIDTH);
    with_type(call.values, call.dtype, [&](auto* values) { activate_range(call.activation, values, own); });
  });
}
