// A linear layer for a few tokens. The matmul is memory-bound, so each thread streams its part of the weights once.
#pragma once

#include <type_traits>

#include "int8_arithmetic.h"
#include "threads.h"

// So many rows of weights are read side by side, each with so many tokens at a time.
constexpr int STREAMS = 4, TOKENS_AT_ONCE = WIDTH == 16 ? 4 : 2;

// Calls `function(first token, count as a constant)` for each group of tokens.
template <class Function>
inline void for_token_groups(Size tokens, Function function) {
  Size token = 0;
  for (; token + TOKENS_AT_ONCE <= tokens; token += TOKENS_AT_ONCE)
    function(token, std::integral_constant<int, TOKENS_AT_ONCE>{});
  for (; token + 2 <= tokens; token += 2) function(token, std::integral_constant<int, 2>{});
  if (token < tokens) function(token, std::integral_constant<int, 1>{});
}

class FewRowsLinear {
 public:
  // For `rows` tokens, and matrices with at most `width` inputs, or outputs if they are transposed.
  FewRowsLinear(Size rows, Size width, Size threads)
      : rows_(rows), stride_(round_up(width, 4 * WIDTH)), scratch_(threads * rows * stride_), levels_(threads * rows) {}

  // All threads of a parallel region call this. The output is complete after their next barrier.
  void run(const Matrix& matrix, const float* input, float* output, Thread thread) const {
    if (matrix.dtype == INT8) return int8(matrix, input, output, thread);
    with_type(matrix.weight, matrix.dtype, [&](const auto* weight) {
      matrix.is_transposed ? by_inputs(matrix, weight, input, output, thread)
                           : by_outputs<Singles>(matrix, weight, input, matrix.inputs, matrix.bias, output,
                                                 thread.share(matrix.outputs, STREAMS));
    });
  }

 private:
  const Size rows_, stride_;
  Scratch<> scratch_;
  Scratch<Levels> levels_;

  // Weights [outputs, inputs]: each output is a dot product. `stride` is that of the input's rows.
  template <class Product, class Weight, class Input>
  void by_outputs(const Matrix& matrix, const Weight* weight, const Input* input, Size stride, const float* bias,
                  float* output, Range outputs) const {
    constexpr Size STEP = WIDTH * Product::PER_WORD;
    const Size inputs = matrix.inputs, whole = inputs / STEP * STEP;
    // The streams lie far apart, so that each runs through memory without a jump.
    const Size per_stream = round_up(outputs.end - outputs.begin, STREAMS) / STREAMS;
    for (Size step = 0; step < per_stream; step++) {
      Size own[STREAMS];
      for (int stream = 0; stream < STREAMS; stream++)
        own[stream] = std::min(outputs.begin + stream * per_stream + step, outputs.end - 1);
      for_token_groups(rows_, [&](Size first, auto group) {
        constexpr int TOKENS = decltype(group)::value;
        typename Product::Sums sums[STREAMS][TOKENS] = {};
        auto add = [&](Size at, Size count) __attribute__((always_inline)) {
#pragma GCC unroll 8
          for (int stream = 0; stream < STREAMS; stream++) {
            prefetch_ahead(weight + own[stream] * inputs + at);
            const Floats weights = load(weight + own[stream] * inputs + at, count);
#pragma GCC unroll 4
            for (int token = 0; token < TOKENS; token++)
              Product::add(sums[stream][token], load(input + (first + token) * stride + at, count), weights);
          }
        };
        if (whole < inputs) add(whole, inputs - whole);
        for (Size at = 0; at < whole; at += STEP) add(at, STEP);
#pragma GCC unroll 8
        for (int stream = 0; stream < STREAMS; stream++) {
          const float offset = bias ? bias[own[stream]] : 0;
#pragma GCC unroll 4
          for (int token = 0; token < TOKENS; token++)
            output[(first + token) * matrix.outputs + own[stream]] = sum(sums[stream][token]) + offset;
        }
      });
    }
  }

  // Weights [inputs, outputs], as XLNet stores them: each thread sums over its own inputs, and then those sums are
  // added.
  template <class Element>
  void by_inputs(const Matrix& matrix, const Element* weight, const float* input, float* output, Thread thread) const {
    const Size outputs = matrix.outputs;
    const Range inputs = thread.share(matrix.inputs, STREAMS);
    const Size per_stream = round_up(inputs.end - inputs.begin, STREAMS) / STREAMS;
    float* sums = scratch_ + thread.index * rows_ * stride_;
    for (Size token = 0; token < rows_; token++) std::fill_n(sums + token * stride_, round_up(outputs, WIDTH), 0.f);
    for (Size step = 0; step < per_stream; step++) {
      for_token_groups(rows_, [&](Size first, auto group) {
        constexpr int TOKENS = decltype(group)::value;
        const Element* rows[STREAMS];
        float factors[STREAMS][TOKENS];
        for (int stream = 0; stream < STREAMS; stream++) {
          const Size own = inputs.begin + stream * per_stream + step;
          rows[stream] = weight + std::min(own, inputs.end - 1) * outputs;
          for (int token = 0; token < TOKENS; token++)
            factors[stream][token] = own < inputs.end ? input[(first + token) * matrix.inputs + own] : 0;
        }
        for (Size at = 0; at < outputs; at += WIDTH) {
          Floats weights[STREAMS];
#pragma GCC unroll 4
          for (int stream = 0; stream < STREAMS; stream++)
            prefetch_ahead(rows[stream] + at), weights[stream] = load(rows[stream] + at, outputs - at);
#pragma GCC unroll 4
          for (int token = 0; token < TOKENS; token++) {
            Floats total = load(sums + (first + token) * stride_ + at);
#pragma GCC unroll 4
            for (int stream = 0; stream < STREAMS; stream++) total += factors[stream][token] * weights[stream];
            store(sums + (first + token) * stride_ + at, total);
          }
        }
      });
    }
    thread.barrier();
    const Range own = thread.share(outputs, WIDTH);
    for (Size token = 0; token < rows_; token++) {
      for (Size at = own.begin; at < own.end; at += WIDTH) {
        Floats total = matrix.bias ? load(matrix.bias + at, outputs - at) : Floats{};
        for (int other = 0; other < thread.count; other++)
          total += load(scratch_ + (other * rows_ + token) * stride_ + at);
        store(output + token * outputs + at, total, outputs - at);
      }
    }
    thread.barrier();  // The next matrix overwrites the sums.
  }

  // Each thread quantises the inputs for itself, which is faster than waiting for another to do it.
  void int8(const Matrix& matrix, const float* input, float* output, Thread thread) const {
    int8_t* bytes = reinterpret_cast<int8_t*>(scratch_ + thread.index * rows_ * stride_);
    Levels* levels = levels_ + thread.index * rows_;
    for (Size token = 0; token < rows_; token++)
      levels[token] = quantise(input + token * matrix.inputs, matrix.inputs, bytes + token * stride_);
    const Range own = thread.share(matrix.outputs, WIDTH);
    with_quads([&](auto product) {
      by_outputs<decltype(product)>(matrix, static_cast<int8_t*>(matrix.weight), bytes, stride_, nullptr, output, own);
    });
    for (Size token = 0; token < rows_; token++, output += matrix.outputs) {
      for (Size at = own.begin, count; (count = own.end - at) > 0; at += WIDTH)
        store(output + at, dequantised(matrix, levels[token], load(output + at, count), at), count);
    }
  }
};

inline void few_rows_linear(const LinearArguments& call, Size threads) {
  const FewRowsLinear linear(call.rows, call.matrix.is_transposed ? call.matrix.outputs : call.matrix.inputs, threads);
  in_parallel(threads, [&](Thread thread) {
    linear.run(call.matrix, static_cast<float*>(call.input), static_cast<float*>(call.output), thread);
  });
}
