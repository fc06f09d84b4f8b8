// A token's inputs become 256 levels between their minimum and maximum. Those are multiplied with int8 weights exactly.
#pragma once

#include "matrix.h"

struct Levels {
  float low, step;  // An input is about `low + level * step`.
};

inline void store_low_bytes(uint8_t* target, Ints numbers) {
#if defined(__AVX512F__)
  store(target, _mm512_maskz_cvtepi32_epi8(0xFFFF, __m512i(numbers)));
#else
  using Bytes = uint8_t __attribute__((vector_size(4 * WIDTH)));
  Bytes every_fourth{};
  for (int lane = 0; lane < WIDTH; lane++) every_fourth[lane] = 4 * lane;
  const Bytes gathered = __builtin_shuffle(Bytes(numbers), every_fourth);
  std::memcpy(target, &gathered, WIDTH);
#endif
}

// Writes `levels` up to the next multiple of 4 * WIDTH, with zeros after the inputs.
inline Levels quantise(const float* input, Size count, uint8_t* levels) {
  Floats lows = splat(input[0]), highs = lows;
  Ints is_nan{};
  auto include = [&](Floats values) {
    lows = minimum(lows, values), highs = maximum(highs, values), is_nan |= values != values;
  };
  const Size whole = count / WIDTH * WIDTH;
  for (Size at = 0; at < whole; at += WIDTH) prefetch_ahead(input + at), include(load(input + at));
  for (Size at = whole; at < count; at++) include(splat(input[at]));
  const float low = reduce(lows, minimum), span = sum(is_nan) ? NAN : largest(highs) - low;
  const float per_unit = span > 1e-30f ? 255 / span : 0;
  for (Size at = 0; at < count; at += WIDTH) {
    // Adding 2^23 rounds to the nearest integer, and leaves that in the low byte.
    store_low_bytes(levels + at, Ints((load(input + at, count - at) - low) * per_unit + 8388608.f));
  }
  std::fill(levels + count, levels + round_up(count, 4 * WIDTH), 0);
  return {low, span / 255};
}

// Adds to each lane of `sums` the products of four unsigned `levels` with four signed `weights`.
// Without VNNI, pairs of products are added in 16 bits. The weights stop at 64 so that this cannot saturate.
template <bool VNNI>
inline Ints add_products(Ints sums, Ints levels, Ints weights) {
#if defined(__AVX512F__)
  if constexpr (VNNI) {  // As assembly, so that one build serves processors with and without it.
    asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(levels), "v"(weights));
    return sums;
  }
  return sums + Ints(_mm512_madd_epi16(_mm512_maddubs_epi16(__m512i(levels), __m512i(weights)), _mm512_set1_epi16(1)));
#elif defined(__AVX2__)
  return sums + Ints(_mm256_madd_epi16(_mm256_maddubs_epi16(__m256i(levels), __m256i(weights)), _mm256_set1_epi16(1)));
#else
  const __m128i left = __m128i(levels), right = __m128i(weights);
  const __m128i even =
      _mm_madd_epi16(_mm_and_si128(left, _mm_set1_epi16(255)), _mm_srai_epi16(_mm_slli_epi16(right, 8), 8));
  return sums + Ints(even) + Ints(_mm_madd_epi16(_mm_srli_epi16(left, 8), _mm_srai_epi16(right, 8)));
#endif
}

inline bool has_vnni() { return WIDTH == 16 && __builtin_cpu_supports("avx512vnni"); }

// Writes `count` outputs of one token, from output number `first` on, given their integer sums.
// Both int8 kernels end here, so a token gets the same result in any batch.
inline void dequantise(const Matrix& matrix, Levels levels, Ints sums, Size first, Size count, float* output) {
  auto part = [&](const float* by_output) { return load(by_output + first, count); };
  Floats scaled = __builtin_convertvector(sums, Floats) * (part(matrix.scales) * levels.step);
  asm("" : "+v"(scaled));  // Or the compiler may fuse different operations in different callers.
  const Floats result = scaled + part(matrix.row_sums) * levels.low;
  store(output + first, matrix.bias ? result + part(matrix.bias) : result, count);
}
