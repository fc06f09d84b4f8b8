// An int8 linear layer for many tokens.
//
// The tokens go into the lanes of the vectors, and the weights are broadcast. So only the inputs are packed, while they
// are quantised, and the weights need no second copy.
#pragma once

#include "int8_arithmetic.h"
#include "threads.h"

constexpr int PANEL_VECTORS = WIDTH == 16 ? 3 : 2, PANEL_TOKENS = PANEL_VECTORS * WIDTH,
              INT8_TILE_OUTPUTS = WIDTH == 16 ? 8 : 4;
constexpr Size OUTPUTS_PER_ITEM = 256;

// The integer sums [INT8_TILE_OUTPUTS][PANEL_VECTORS] of the outputs from `first`, for a panel [inputs /
// 4][PANEL_VECTORS].
template <bool VNNI, int VECTORS>
void int8_tile(const Matrix& matrix, Size first, const Ints* panel, Ints (*result)[PANEL_VECTORS]) {
  const int8_t* rows[INT8_TILE_OUTPUTS];
  for (int row = 0; row < INT8_TILE_OUTPUTS; row++) {
    rows[row] = static_cast<const int8_t*>(matrix.weight) + std::min(first + row, matrix.outputs - 1) * matrix.inputs;
  }
  Ints sums[INT8_TILE_OUTPUTS][VECTORS] = {};
  auto add_four_inputs = [&](Size at, Size bytes) __attribute__((always_inline)) {
#pragma GCC unroll 8
    for (int row = 0; row < INT8_TILE_OUTPUTS; row++) {
      int32_t four = 0;
      std::memcpy(&four, rows[row] + at, bytes);
#pragma GCC unroll 3
      for (int vector = 0; vector < VECTORS; vector++) {
        sums[row][vector] =
            add_products<VNNI>(sums[row][vector], panel[at / 4 * PANEL_VECTORS + vector], four + Ints{});
      }
    }
  };
  const Size whole = matrix.inputs / 4 * 4;
  if (whole < matrix.inputs) add_four_inputs(whole, matrix.inputs - whole);
  for (Size at = 0; at < whole; at += 4) add_four_inputs(at, 4);
#pragma GCC unroll 8
  for (int row = 0; row < INT8_TILE_OUTPUTS; row++) {
#pragma GCC unroll 3
    for (int vector = 0; vector < VECTORS; vector++) result[row][vector] = sums[row][vector];
  }
}

template <bool VNNI>
void int8_panel(const LinearArguments& call, const Ints* panel, const Levels* levels, Range tokens, Range outputs) {
  const Size vectors = round_up(tokens.end - tokens.begin, WIDTH) / WIDTH;
  const auto tile = vectors == 1   ? int8_tile<VNNI, 1>
                    : vectors == 2 ? int8_tile<VNNI, 2>
                                   : int8_tile<VNNI, PANEL_VECTORS>;
  for (Size first = outputs.begin; first < outputs.end; first += WIDTH) {
    Ints sums[WIDTH][PANEL_VECTORS];
    for (int row = 0; row < WIDTH; row += INT8_TILE_OUTPUTS) tile(call.matrix, first + row, panel, sums + row);
    for (Size vector = 0; vector < vectors; vector++) {
      Floats square[WIDTH];
#pragma GCC unroll 16
      for (int row = 0; row < WIDTH; row++) square[row] = Floats(sums[row][vector]);
      transpose(square);
      for (Size lane = 0, token = tokens.begin + vector * WIDTH; lane < WIDTH && token < tokens.end; lane++, token++) {
        dequantise(call.matrix, levels[token], Ints(square[lane]), first, outputs.end - first,
                   call.output + token * call.matrix.outputs);
      }
    }
  }
}

inline void int8_matmul(const LinearArguments& call, Size threads) {
  const Size inputs = call.matrix.inputs, padded = round_up(inputs, 4 * WIDTH), panel_len = padded / 4 * PANEL_VECTORS;
  const Size panels = round_up(call.rows, PANEL_TOKENS) / PANEL_TOKENS;
  Scratch<Ints> packed(panels * panel_len);
  Scratch<Levels> levels(call.rows);
  Scratch<uint8_t> unpacked(threads * WIDTH * padded);

  for_each_item(threads, round_up(call.rows, WIDTH) / WIDTH, [&](Size vector, int thread) {
    uint8_t* rows = unpacked + thread * WIDTH * padded;
    for (Size lane = 0, token = vector * WIDTH; lane < WIDTH && token < call.rows; lane++, token++) {
      levels[token] = quantise(call.input + token * inputs, inputs, rows + lane * padded);
    }
    Ints* target = packed + vector / PANEL_VECTORS * panel_len + vector % PANEL_VECTORS;
    for (Size at = 0; at < padded; at += 4 * WIDTH) {
      Floats square[WIDTH];
#pragma GCC unroll 16
      for (int lane = 0; lane < WIDTH; lane++) square[lane] = load_as<Floats>(rows + lane * padded + at);
      transpose(square);
      for (int row = 0; row < WIDTH; row++) target[(at / 4 + row) * PANEL_VECTORS] = Ints(square[row]);
    }
  });

  // Neighbouring items have the same weights, which then stay in the L2 cache.
  const auto multiply = has_vnni() ? int8_panel<true> : int8_panel<false>;
  const Size outputs = call.matrix.outputs, parts = round_up(outputs, OUTPUTS_PER_ITEM) / OUTPUTS_PER_ITEM;
  for_each_item(threads, parts * panels, [&](Size item, int) {
    const Size panel = item % panels, token = panel * PANEL_TOKENS, first = item / panels * OUTPUTS_PER_ITEM;
    const Range tokens{token, std::min(token + PANEL_TOKENS, call.rows)};
    multiply(call, packed + panel * panel_len, levels, tokens, {first, std::min(first + OUTPUTS_PER_ITEM, outputs)});
  });
}
