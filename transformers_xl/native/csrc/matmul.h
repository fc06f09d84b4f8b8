// Matmuls of small matrices that lie in the CPU's cache. All sizes and strides count words of 32 bits, and `Product`
// says what a word holds.
#pragma once

#include "products.h"

// The left operand. Its word (row, k) is at `data[row * row_stride + k * depth_stride]`, so it may be transposed.
struct Left {
  const float* data;
  Size row_stride, depth_stride;
};

// The right operand. The v-th vector of its row k is at `data[k * depth_stride + v * vector_stride]`.
struct Right {
  const float* data;
  Size depth_stride, vector_stride;
};

template <class Product, int ROWS, int VECTORS>
void matmul_tile(Left left, Right right, float* result, Size stride, Size depth, bool accumulate) {
  using Sums = typename Product::Sums;
  Sums sums[ROWS][VECTORS];
#pragma GCC unroll 24
  for (int index = 0; index < ROWS * VECTORS; index++) {
    sums[index / VECTORS][index % VECTORS] = Sums{};
    __builtin_prefetch(result + index / VECTORS * stride + index % VECTORS * WIDTH);
  }
  for (Size k = 0; k < depth; k++, left.data += left.depth_stride, right.data += right.depth_stride) {
    if (Product::PER_WORD > 1) __builtin_prefetch(left.data + (ROWS + k % 8) * left.row_stride);  // The next strip.
    Floats row_k[VECTORS];
#pragma GCC unroll 4
    for (int vector = 0; vector < VECTORS; vector++) row_k[vector] = load(right.data + vector * right.vector_stride);
#pragma GCC unroll 6
    for (int row = 0; row < ROWS; row++) {
      const Floats word = Floats(load_as<int32_t>(left.data + row * left.row_stride) + Ints{});
#pragma GCC unroll 4
      for (int vector = 0; vector < VECTORS; vector++) Product::add(sums[row][vector], word, row_k[vector]);
    }
  }
#pragma GCC unroll 24
  for (int index = 0; index < ROWS * VECTORS; index++) {
    const int row = index / VECTORS, vector = index % VECTORS;
    float* target = result + row * stride + vector * WIDTH;
    store(target, accumulate ? load_as<Sums>(target) + sums[row][vector] : sums[row][vector]);
  }
}

// Picks the tile of `rows` x `vectors`, which is smaller than a full one at the edges.
template <class Product, int ROWS = Product::ROWS, int VECTORS = TILE_VECTORS, class... Arguments>
inline void any_matmul_tile(Size rows, Size vectors, Arguments... arguments) {
  if constexpr (ROWS > 1) {
    if (rows < ROWS) return any_matmul_tile<Product, ROWS - 1, VECTORS>(rows, vectors, arguments...);
  }
  if constexpr (VECTORS > 1) {
    if (vectors < VECTORS) return any_matmul_tile<Product, ROWS, VECTORS - 1>(rows, vectors, arguments...);
  }
  matmul_tile<Product, ROWS, VECTORS>(arguments...);
}

// result [rows, columns] = left [rows, depth] x right [depth, columns], or += with `accumulate`.
// The columns are rounded up to whole vectors, for which `right` and `result` must have room.
template <class Product = Singles>
void matmul(Left left, Right right, float* result, Size stride, Size rows, Size columns, Size depth, bool accumulate) {
  // Floats go in steps whose right operand stays in the L1 cache. That also keeps the rounding of long sums small.
  const Size vectors = round_up(columns, WIDTH) / WIDTH, step = Product::PER_WORD == 1 ? 128 : depth;
  for (Size k = 0; k < depth; k += step) {
    for (Size vector = 0; vector < vectors; vector += TILE_VECTORS) {
      Right panel = right;
      panel.data += k * right.depth_stride + vector * right.vector_stride;
      for (Size row = 0; row < rows; row += Product::ROWS) {
        const Left strip{left.data + row * left.row_stride + k * left.depth_stride, left.row_stride, left.depth_stride};
        any_matmul_tile<Product>(rows - row, vectors - vector, strip, panel, result + row * stride + vector * WIDTH,
                                 stride, std::min(step, depth - k), accumulate || k > 0);
      }
    }
  }
}

template <class Product>
Size words_for(Size numbers) {
  return round_up(numbers, Product::PER_WORD) / Product::PER_WORD;
}

// Copies a row of `width` numbers into whole vectors of words, which end in zeros: a row of a left operand.
template <class Product, class Element>
void pack_left(const Element* source, Size width, float* packed) {
  for (Size at = 0; at < width; at += WIDTH * Product::PER_WORD, packed += WIDTH)
    store(packed, Product::along_row(source + at, width - at));
}

// Copies `source` [depth, columns] into rows of whole vectors, which end in zeros.
template <class Product = Singles, class Element>
Right pack_right(const Element* source, Size stride, Size depth, Size columns, float* packed) {
  const Right right{packed, round_up(columns, WIDTH), WIDTH};
  for (Size row = 0; row < depth; row += Product::PER_WORD) {
    for (Size at = 0; at < columns; at += WIDTH, packed += WIDTH) {
      const Element* first = source + row * stride + at;
      for (int next = 0; next < Product::PER_WORD; next++)
        prefetch_ahead(first, (16 + next) * stride * sizeof(Element));
      store(packed, Product::across_rows(first, columns - at, stride, depth - row));
    }
  }
  return right;
}

// Copies `source` [columns, depth] into panels [columns / WIDTH, words, WIDTH]: its transpose.
template <class Product = Singles, class Element>
Right pack_transposed(const Element* source, Size stride, Size columns, Size depth, float* packed) {
  const Size words = words_for<Product>(depth);
  const Right right{packed, WIDTH, words * WIDTH};
  for (Size first = 0; first < columns; first += WIDTH) {
    for (Size word = 0, at = 0; word < words; word += WIDTH, at += WIDTH * Product::PER_WORD) {
      Floats square[WIDTH];
#pragma GCC unroll 16
      for (int lane = 0; lane < WIDTH; lane++) {
        const Element* row = source + (first + lane) * stride + at;
        for (Size byte = 0; byte < Size(WIDTH * Product::PER_WORD * sizeof(Element)); byte += 64)
          prefetch_ahead(row, WIDTH * stride * sizeof(Element) + byte);
        square[lane] = Product::along_row(row, first + lane < columns ? depth - at : 0);
      }
      transpose(square);
      for (Size row = 0; row < std::min<Size>(WIDTH, words - word); row++, packed += WIDTH) store(packed, square[row]);
    }
  }
  return right;
}
