// Vectors of floats and integers, as wide as the instruction set of this build allows.
#pragma once

#if defined(__x86_64__)
#include <immintrin.h>
#endif

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <utility>

#if defined(__AVX512F__)
constexpr int WIDTH = 16;
#elif defined(__AVX2__)
constexpr int WIDTH = 8;
#else
constexpr int WIDTH = 4;  // SSE2 or NEON.
#endif

using Size = int64_t;
using Floats = float __attribute__((vector_size(WIDTH * 4)));
using Ints = int32_t __attribute__((vector_size(WIDTH * 4)));
using Unsigneds = uint32_t __attribute__((vector_size(WIDTH * 4)));

// The element types that Python may pass. `DTYPES` in library.py has the same numbers.
enum Dtype : Size { FLOAT32, BFLOAT16, INT8 };
struct BFloat16 {
  uint16_t bits;
};

inline Size round_up(Size value, Size step) { return (value + step - 1) / step * step; }

template <class Vector>
inline Vector load_as(const void* source) {
  Vector vector;
  std::memcpy(&vector, source, sizeof vector);
  return vector;
}

template <class Vector>
inline void store(void* target, Vector vector) {
  std::memcpy(target, &vector, sizeof vector);
}

// How far ahead a stream of reads is prefetched. A core's own prefetcher stops at the end of each page.
constexpr Size PREFETCH_BYTES = 2048;

inline void prefetch_ahead(const void* address, Size bytes = PREFETCH_BYTES) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(address) + bytes), 0, 2);
}

inline Floats splat(float value) { return value - Floats{}; }

using Lanes = std::make_integer_sequence<int, WIDTH>;

template <int... LANES>
inline Ints as_vector(std::integer_sequence<int, LANES...>) {
  return Ints{LANES...};
}

inline Ints lane_numbers() { return as_vector(Lanes{}); }

// WIDTH numbers of 8 or 16 bits, one in each lane. GCC's own conversion of vectors is slow on x86.
template <class Narrow>
inline Ints widen(const Narrow* source) {
#if defined(__AVX512F__)
  if constexpr (sizeof(Narrow) == 1) return Ints(_mm512_maskz_cvtepu8_epi32(0xFFFF, load_as<__m128i>(source)));
  return Ints(_mm512_maskz_cvtepu16_epi32(0xFFFF, load_as<__m256i>(source)));
#elif defined(__AVX2__)
  if constexpr (sizeof(Narrow) == 1) return Ints(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load_as<int64_t>(source))));
  return Ints(_mm256_cvtepu16_epi32(load_as<__m128i>(source)));
#else
  typedef Narrow Vector __attribute__((vector_size(WIDTH * sizeof(Narrow))));
  return __builtin_convertvector(load_as<Vector>(source), Ints);
#endif
}

// The inverse of `widen`, for numbers that fit.
template <class Narrow>
inline void narrow(Narrow* target, Ints numbers) {
#if defined(__AVX512F__)
  if constexpr (sizeof(Narrow) == 1) return store(target, _mm512_maskz_cvtepi32_epi8(0xFFFF, __m512i(numbers)));
  store(target, _mm512_maskz_cvtepi32_epi16(0xFFFF, __m512i(numbers)));
#elif defined(__AVX2__)
  const __m256i all = __m256i(numbers);
  const __m128i shorts = _mm_packus_epi32(_mm256_castsi256_si128(all), _mm256_extracti128_si256(all, 1));
  sizeof(Narrow) == 1 ? store(target, _mm_cvtsi128_si64(_mm_packus_epi16(shorts, shorts))) : store(target, shorts);
#else
  typedef Narrow Vector __attribute__((vector_size(WIDTH * sizeof(Narrow))));
  store(target, __builtin_convertvector(numbers, Vector));
#endif
}

// WIDTH elements of either type, as floats. Bytes are not converted: four of them fill each lane.
inline Floats load(const float* source) { return load_as<Floats>(source); }
inline Floats load(const BFloat16* source) { return Floats(widen(&source->bits) << 16); }
inline Floats load(const int8_t* source) { return load_as<Floats>(source); }

inline void store(BFloat16* target, Floats vector) {
  const Unsigneds bits = Unsigneds(vector), rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;  // Ties go to even.
  narrow(&target->bits, vector == vector ? Ints(rounded) : Ints{} + 0x7FC0);
}

// The first `count` elements, followed by zeros. It reads nothing past them.
template <class Element>
inline Floats load(const Element* source, Size count) {
  constexpr Size FULL = sizeof(Element) == 1 ? 4 * WIDTH : WIDTH;
  if (count >= FULL) return load(source);
  Element part[FULL] = {};
  if (count <= 0) return Floats{};
#if defined(__AVX512F__)
  const __m512i bytes = _mm512_maskz_loadu_epi8((1ull << count * sizeof(Element)) - 1, source);
  std::memcpy(part, &bytes, sizeof part);
#else
  std::memcpy(part, source, count * sizeof(Element));
#endif
  return load(part);
}

template <class Element>
inline void store(Element* target, Floats vector, Size count) {
  if (count >= WIDTH) return store(target, vector);
  Element part[WIDTH];
  store(part, vector);
  std::memcpy(target, part, count * sizeof(Element));
}

// Calls `function` with `data` as a pointer to its float type.
template <class Function>
inline void with_type(void* data, Dtype dtype, Function function) {
  dtype == FLOAT32 ? function(static_cast<float*>(data)) : function(static_cast<BFloat16*>(data));
}

// Lane i of the result is lane SOURCE(i) of `first` followed by `second`.
template <int (*SOURCE)(int), class Vector, int... LANES>
inline Vector shuffle(Vector first, Vector second, std::integer_sequence<int, LANES...>) {
#if defined(__clang__)
  return __builtin_shufflevector(first, second, SOURCE(LANES)...);
#else
  return __builtin_shuffle(first, second, Ints{SOURCE(LANES)...});
#endif
}

template <int STEP>
constexpr int partner(int lane) {
  return lane ^ STEP;
}

// Takes lanes from two vectors in turn, from their lower (0) or upper (1) halves.
template <int HALF>
constexpr int in_turn(int lane) {
  return HALF * WIDTH / 2 + lane / 2 + lane % 2 * WIDTH;
}

// Combines all lanes in log2(WIDTH) steps.
template <int STEP = WIDTH / 2, class Vector, class Combine>
inline auto reduce(Vector vector, Combine combine) {
  vector = combine(vector, shuffle<partner<STEP>>(vector, vector, Lanes{}));
  if constexpr (STEP > 1) return reduce<STEP / 2>(vector, combine);
  return +vector[0];
}

// If either is NaN, these return the second.
inline Floats maximum(Floats first, Floats second) { return first > second ? first : second; }
inline Floats minimum(Floats first, Floats second) { return first < second ? first : second; }

inline float largest(Floats vector) {
  return reduce(vector, [](Floats first, Floats second) { return maximum(first, second); });
}

template <class Vector>
inline auto sum(Vector vector) {
  return reduce(vector, [](Vector first, Vector second) { return first + second; });
}

// Transposes a square of WIDTH vectors. Each round interleaves the upper half of the rows with the lower half.
__attribute__((always_inline)) inline void transpose(Floats (&rows)[WIDTH]) {
#pragma GCC unroll 4
  for (int round = 1; round < WIDTH; round *= 2) {
    Floats mixed[WIDTH];
#pragma GCC unroll 8
    for (int row = 0; row < WIDTH / 2; row++) {
      mixed[2 * row] = shuffle<in_turn<0>>(rows[row], rows[row + WIDTH / 2], Lanes{});
      mixed[2 * row + 1] = shuffle<in_turn<1>>(rows[row], rows[row + WIDTH / 2], Lanes{});
    }
#pragma GCC unroll 16
    for (int row = 0; row < WIDTH; row++) rows[row] = mixed[row];
  }
}
