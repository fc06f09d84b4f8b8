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
    if (matrix.dtype == INT8)
      return has_vnni() ? int8<true>(matrix, input, output, thread) : int8<false>(matrix, input, output, thread);
    auto multiply = [&](const auto* weight) {
      matrix.is_transposed ? by_inputs(matrix, weight, input, output, thread)
                           : by_outputs(matrix, weight, input, output, thread);
    };
    matrix.dtype == FLOAT32 ? multiply(static_cast<float*>(matrix.weight))
                            : multiply(static_cast<BFloat16*>(matrix.weight));
  }

 private:
  const Size rows_, stride_;
  Scratch<> scratch_;
  Scratch<Levels> levels_;

  // Weights [outputs, inputs]: each output is a dot product.
  template <class Element>
  void by_outputs(const Matrix& matrix, const Element* weight, const float* input, float* output, Thread thread) const {
    const Size inputs = matrix.inputs, whole = inputs / WIDTH * WIDTH;
    const Range outputs = thread.share(matrix.outputs, STREAMS);
    // The streams lie far apart, so that each runs through memory without a jump.
    const Size per_stream = round_up(outputs.end - outputs.begin, STREAMS) / STREAMS;
    for (Size step = 0; step < per_stream; step++) {
      Size own[STREAMS];
      for (int stream = 0; stream < STREAMS; stream++)
        own[stream] = std::min(outputs.begin + stream * per_stream + step, outputs.end - 1);
      for_token_groups(rows_, [&](Size first, auto group) {
        constexpr int TOKENS = decltype(group)::value;
        Floats sums[STREAMS][TOKENS] = {};
        auto add = [&](Size at, Size count) __attribute__((always_inline)) {
#pragma GCC unroll 4
          for (int stream = 0; stream < STREAMS; stream++) {
            prefetch_ahead(weight + own[stream] * inputs + at);
            const Floats weights = load(weight + own[stream] * inputs + at, count);
#pragma GCC unroll 4
            for (int token = 0; token < TOKENS; token++)
              sums[stream][token] += weights * load(input + (first + token) * inputs + at, count);
          }
        };
        if (whole < inputs) add(whole, inputs - whole);
        for (Size at = 0; at < whole; at += WIDTH) add(at, WIDTH);
#pragma GCC unroll 4
        for (int stream = 0; stream < STREAMS; stream++) {
          const float bias = matrix.bias ? matrix.bias[own[stream]] : 0;
#pragma GCC unroll 4
          for (int token = 0; token < TOKENS; token++)
            output[(first + token) * matrix.outputs + own[stream]] = sum(sums[stream][token]) + bias;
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
  template <bool VNNI>
  void int8(const Matrix& matrix, const float* input, float* output, Thread thread) const {
    const Size inputs = matrix.inputs, whole = inputs / (4 * WIDTH) * (4 * WIDTH);
    uint8_t* bytes = reinterpret_cast<uint8_t*>(scratch_ + thread.index * rows_ * stride_);
    Levels* levels = levels_ + thread.index * rows_;
    for (Size token = 0; token < rows_; token++)
      levels[token] = quantise(input + token * inputs, inputs, bytes + token * stride_);
    const Range outputs = thread.share(matrix.outputs, WIDTH);
    for (Size block = outputs.begin; block < outputs.end; block += WIDTH) {
      for_token_groups(rows_, [&](Size first, auto group) {
        constexpr int TOKENS = decltype(group)::value;
        Ints totals[TOKENS];
        for (int lane = 0; lane < WIDTH; lane += STREAMS) {
          Ints sums[STREAMS][TOKENS] = {};
          auto add = [&](Size at, Size count) __attribute__((always_inline)) {
#pragma GCC unroll 4
            for (int stream = 0; stream < STREAMS; stream++) {
              const int8_t* source =
                  static_cast<int8_t*>(matrix.weight) + std::min(block + lane + stream, outputs.end - 1) * inputs + at;
              Ints weights{};
              prefetch_ahead(source, 2 * STREAMS * inputs);
              std::memcpy(&weights, source, count);
#pragma GCC unroll 4
              for (int token = 0; token < TOKENS; token++) {
                sums[stream][token] = add_products<VNNI>(
                    sums[stream][token], load_as<Ints>(bytes + (first + token) * stride_ + at), weights);
              }
            }
          };
          if (whole < inputs) add(whole, inputs - whole);
          for (Size at = 0; at < whole; at += 4 * WIDTH) add(at, 4 * WIDTH);
#pragma GCC unroll 4
          for (int stream = 0; stream < STREAMS; stream++) {
#pragma GCC unroll 4
            for (int token = 0; token < TOKENS; token++) totals[token][lane + stream] = sum(sums[stream][token]);
          }
        }
        for (int token = 0; token < TOKENS; token++) {
          dequantise(matrix, levels[first + token], totals[token], block, outputs.end - block,
                     output + (first + token) * matrix.outputs);
        }
      });
    }
  }
};

inline void few_rows_linear(const LinearArguments& call, Size threads) {
  const FewRowsLinear linear(call.rows, call.matrix.is_transposed ? call.matrix.outputs : call.matrix.inputs, threads);
  in_parallel(threads, [&](Thread thread) { linear.run(call.matrix, call.input, call.output, thread); });
}
