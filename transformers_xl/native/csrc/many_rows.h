// A linear layer for many tokens, which multiplies in int8 or in bfloat16.
//
// The weights are packed, and for bfloat16 rounded, one panel at a time in the cache. So they have no second copy.
#pragma once

#include <type_traits>

#include "int8_arithmetic.h"
#include "matmul.h"
#include "threads.h"

constexpr Size PANEL_OUTPUTS = 64, BLOCK_TOKENS = 48;

template <class Product>
class ManyRowsLinear {
  static constexpr bool IS_INT8 = Product::PER_WORD == 4;

 public:
  ManyRowsLinear(const LinearArguments& arguments, Size threads)
      : call(arguments),
        matrix(call.matrix),
        words(words_for<Product>(matrix.inputs)),
        stride(round_up(words, 32) + 16),  // An odd number of cache lines, so that rows use different cache sets.
        tokens(call.rows * stride),
        panels(threads * words * PANEL_OUTPUTS),
        levels(call.rows) {}

  void pack_tokens(Range rows) const {
    const Size inputs = matrix.inputs;
    for (Size row = rows.begin; row < rows.end; row++) {
      float* packed = tokens + row * stride;
      if constexpr (IS_INT8) {
        levels[row] =
            quantise(static_cast<float*>(call.input) + row * inputs, inputs, reinterpret_cast<int8_t*>(packed));
      } else {
        with_type(call.input, call.input_dtype,
                  [&](auto* all) { pack_left<Product>(all + row * inputs, inputs, packed); });
      }
    }
  }

  // The panel of outputs from `first`, for some rows.
  void multiply(Size first, Range rows, int thread) const {
    const Size count = std::min(PANEL_OUTPUTS, matrix.outputs - first);
    const Right panel = pack_weights(first, count, panels + thread * words * PANEL_OUTPUTS);
    alignas(64) float sums[BLOCK_TOKENS * PANEL_OUTPUTS];
    for (Size row = rows.begin; row < rows.end; row += BLOCK_TOKENS) {
      const Size block = std::min(BLOCK_TOKENS, rows.end - row);
      with_type(call.output, call.output_dtype, [&](auto* output) {
        for (Size own = row; own < row + block; own++) {
          for (Size at = first; at < first + count; at += 16) prefetch_ahead(output + own * matrix.outputs + at, 0);
        }
        matmul<Product>({tokens + row * stride, stride, 1}, panel, sums, PANEL_OUTPUTS, block, count, words, false);
        finish(sums, {row, row + block}, {first, first + count}, output);
      });
    }
  }

 private:
  const LinearArguments& call;
  const Matrix& matrix;
  const Size words, stride;
  Scratch<> tokens, panels;
  Scratch<Levels> levels;

  Right pack_weights(Size first, Size count, float* packed) const {
    const Size inputs = matrix.inputs;
    Right panel;
    auto pack = [&](auto* all) {
      panel = matrix.is_transposed ? pack_right<Product>(all + first, matrix.outputs, inputs, count, packed)
                                   : pack_transposed<Product>(all + first * inputs, inputs, count, inputs, packed);
    };
    if constexpr (IS_INT8)
      pack(static_cast<int8_t*>(matrix.weight));
    else
      with_type(matrix.weight, matrix.dtype, pack);
    return panel;
  }

  template <class Element>
  void finish(const float* sums, Range rows, Range outputs, Element* output) const {
    const Matrix own = matrix;  // The stores below cannot change a copy, so its fields stay in registers.
    for (Size row = rows.begin; row < rows.end; row++, sums += PANEL_OUTPUTS) {
      for (Size at = outputs.begin; at < outputs.end; at += WIDTH) {
        Floats result = load(sums + at - outputs.begin);
        if (IS_INT8)
          result = dequantised(own, levels[row], __builtin_convertvector(Ints(result), Floats), at);
        else if (own.bias)
          result += load(own.bias + at, outputs.end - at);
        store(output + row * own.outputs + at, result, outputs.end - at);
      }
    }
  }
};

inline void many_rows_linear(const LinearArguments& call, Size threads) {
  prefer_huge_pages(call.output, call.rows * call.matrix.outputs * (call.output_dtype == FLOAT32 ? 4 : 2));
  auto run = [&](auto product) {
    const ManyRowsLinear<decltype(product)> linear(call, threads);
    in_parallel(threads, [&](Thread thread) { linear.pack_tokens(thread.share(call.rows)); });
    // The rows are split only if there are few panels, because each part packs its panel again.
    const Size panels = round_up(call.matrix.outputs, PANEL_OUTPUTS) / PANEL_OUTPUTS;
    const Size parts =
        std::min(round_up(4 * threads, panels) / panels, round_up(call.rows, BLOCK_TOKENS) / BLOCK_TOKENS);
    for_each_item(threads, panels * parts, [&](Size item, int thread) {
      const Range rows = Thread{int(item / panels), int(parts)}.share(call.rows, BLOCK_TOKENS);
      linear.multiply(item % panels * PANEL_OUTPUTS, rows, thread);
    });
  };
  call.matrix.dtype == INT8 ? with_quads(run) : run(Pairs{});
}
