// Matmuls of small float matrices that lie in the CPU's cache, for attention.
#pragma once

#include "simd.h"

// A tile of the result that fills the registers.
constexpr int TILE_ROWS = 6, TILE_VECTORS = WIDTH == 16 ? 4 : 2;

// The left operand. Its element (row, k) is at `data[row * row_stride + k * depth_stride]`, so it may be transposed.
struct Left {
  const float* data;
  Size row_stride, depth_stride;
};

// The right operand. The v-th vector of its row k is at `data[k * depth_stride + v * vector_stride]`.
struct Right {
  const float* data;
  Size depth_stride, vector_stride;
};

template <int ROWS, int VECTORS>
void matmul_tile(Left left, Right right, float* result, Size stride, Size depth, bool accumulate) {
  Floats sums[ROWS][VECTORS] = {};
  for (Size k = 0; k < depth; k++, left.data += left.depth_stride, right.data += right.depth_stride) {
    Floats row_k[VECTORS];
#pragma GCC unroll 4
    for (int vector = 0; vector < VECTORS; vector++) row_k[vector] = load(right.data + vector * right.vector_stride);
#pragma GCC unroll 6
    for (int row = 0; row < ROWS; row++) {
#pragma GCC unroll 4
      for (int vector = 0; vector < VECTORS; vector++)
        sums[row][vector] += left.data[row * left.row_stride] * row_k[vector];
    }
  }
#pragma GCC unroll 6
  for (int row = 0; row < ROWS; row++) {
#pragma GCC unroll 4
    for (int vector = 0; vector < VECTORS; vector++) {
      float* target = result + row * stride + vector * WIDTH;
      store(target, accumulate ? load(target) + sums[row][vector] : sums[row][vector]);
    }
  }
}

// Picks the tile of `rows` x `vectors`, which is smaller than a full one at the edges.
template <int ROWS = TILE_ROWS, int VECTORS = TILE_VECTORS, class... Arguments>
inline void any_matmul_tile(Size rows, Size vectors, Arguments... arguments) {
  if constexpr (ROWS > 1) {
    if (rows < ROWS) return any_matmul_tile<ROWS - 1, VECTORS>(rows, vectors, arguments...);
  }
  if constexpr (VECTORS > 1) {
    if (vectors < VECTORS) return any_matmul_tile<ROWS, VECTORS - 1>(rows, vectors, arguments...);
  }
  matmul_tile<ROWS, VECTORS>(arguments...);
}

// result [rows, columns] = left [rows, depth] x right [depth, columns], or += with `accumulate`.
// The columns are rounded up to whole vectors, for which `right` and `result` must have room.
inline void matmul(Left left, Right right, float* result, Size stride, Size rows, Size columns, Size depth,
                   bool accumulate) {
  const Size vectors = round_up(columns, WIDTH) / WIDTH;
  for (Size vector = 0; vector < vectors; vector += TILE_VECTORS) {
    const Right panel{right.data + vector * right.vector_stride, right.depth_stride, right.vector_stride};
    for (Size row = 0; row < rows; row += TILE_ROWS) {
      const Left strip{left.data + row * left.row_stride, left.row_stride, left.depth_stride};
      float* tile = result + row * stride + vector * WIDTH;
      any_matmul_tile(rows - row, vectors - vector, strip, panel, tile, stride, depth, accumulate);
    }
  }
}

// Copies `source` [rows, width] into rows of whole vectors, which end in zeros.
template <class Element>
void pack_rows(const Element* source, Size stride, Size rows, Size width, float* packed) {
  for (Size row = 0; row < rows; row++) {
    for (Size at = 0; at < width; at += WIDTH, packed += WIDTH) {
      prefetch_ahead(source + row * stride + at, WIDTH * stride * sizeof(Element));
      store(packed, load(source + row * stride + at, width - at));
    }
  }
}

// Copies `source` [rows, width] into panels [rows / WIDTH, width, WIDTH]: its transpose, as a right operand.
template <class Element>
void pack_transposed(const Element* source, Size stride, Size rows, Size width, float* packed) {
  for (Size first = 0; first < rows; first += WIDTH) {
    for (Size at = 0; at < width; at += WIDTH) {
      Floats square[WIDTH];
#pragma GCC unroll 16
      for (int row = 0; row < WIDTH; row++) {
        prefetch_ahead(source + (first + row) * stride + at, WIDTH * stride * sizeof(Element));
        square[row] = first + row < rows ? load(source + (first + row) * stride + at, width - at) : Floats{};
      }
      transpose(square);
      for (Size column = 0; column < std::min<Size>(WIDTH, width - at); column++, packed += WIDTH)
        store(packed, square[column]);
    }
  }
}
