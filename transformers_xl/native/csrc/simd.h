// Vectors of floats and integers, as wide as the instruction set of this build allows.
#pragma once

#include <immintrin.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>

#if defined(__AVX512F__)
constexpr int WIDTH = 16;
#elif defined(__AVX2__)
constexpr int WIDTH = 8;
#else
constexpr int WIDTH = 4;
#endif

using Size = int64_t;
using Floats = float __attribute__((vector_size(WIDTH * 4)));
using Ints = int32_t __attribute__((vector_size(WIDTH * 4)));
using Unsigneds = uint32_t __attribute__((vector_size(WIDTH * 4)));

// The element types that Python may pass. `DTYPES` in library.py has the same numbers.
enum Dtype : Size { FLOAT32, FLOAT16, BFLOAT16, INT8 };
using Half = _Float16;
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

inline Ints lane_numbers() {
  Ints lanes;
  for (int lane = 0; lane < WIDTH; lane++) lanes[lane] = lane;
  return lanes;
}

// WIDTH elements of any type, as floats.
inline Floats load(const float* source) { return load_as<Floats>(source); }

inline Floats load(const Half* source) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xFFFF, load_as<__m256i>(source));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(load_as<__m128i>(source));
#else
  return Floats{float(source[0]), float(source[1]), float(source[2]), float(source[3])};
#endif
}

inline Floats load(const BFloat16* source) {
#if defined(__AVX512F__)
  return Floats(Ints(_mm512_maskz_cvtepu16_epi32(0xFFFF, load_as<__m256i>(source))) << 16);
#elif defined(__AVX2__)
  return Floats(Ints(_mm256_cvtepu16_epi32(load_as<__m128i>(source))) << 16);
#else
  return Floats(Unsigneds{source[0].bits, source[1].bits, source[2].bits, source[3].bits} << 16);
#endif
}

// The first `count` elements, followed by zeros. It reads nothing past them.
template <class Element>
inline Floats load(const Element* source, Size count) {
  if (count >= WIDTH) return load(source);
  Element part[WIDTH] = {};
  std::memcpy(part, source, count * sizeof(Element));
  return load(part);
}

inline void store(float* target, Floats vector, Size count) {
  if (count >= WIDTH) return store(target, vector);
  std::memcpy(target, &vector, count * sizeof(float));
}

inline void assign(float& target, float value) { target = value; }
inline void assign(Half& target, float value) { target = Half(value); }
inline void assign(BFloat16& target, float value) {
  const uint32_t bits = load_as<uint32_t>(&value);
  target.bits = std::isnan(value) ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;  // To nearest, ties to even.
}

// Calls `function` with `data` as a pointer to its real type.
template <class Function>
inline void with_type(void* data, Dtype dtype, Function function) {
  if (dtype == FLOAT32) return function(static_cast<float*>(data));
  if (dtype == FLOAT16) return function(static_cast<Half*>(data));
  function(static_cast<BFloat16*>(data));
}

// Combines all lanes in log2(WIDTH) steps.
template <class Vector, class Combine>
inline auto reduce(Vector vector, Combine combine) {
#pragma GCC unroll 4
  for (int step = WIDTH / 2; step; step /= 2)
    vector = combine(vector, __builtin_shuffle(vector, lane_numbers() ^ step));
  return vector[0];
}

inline Floats maximum(Floats first, Floats second) { return first > second ? first : second; }
inline Floats minimum(Floats first, Floats second) { return first < second ? first : second; }
inline float largest(Floats vector) { return reduce(vector, maximum); }

template <class Vector>
inline auto sum(Vector vector) {
  return reduce(vector, [](Vector first, Vector second) { return first + second; });
}

// Transposes a square of WIDTH vectors. Each round interleaves the upper half of the rows with the lower half.
inline void transpose(Floats (&rows)[WIDTH]) {
  const Ints left = (lane_numbers() >> 1) + (lane_numbers() & 1) * WIDTH, right = left + WIDTH / 2;
#pragma GCC unroll 4
  for (int round = 1; round < WIDTH; round *= 2) {
    Floats mixed[WIDTH];
#pragma GCC unroll 8
    for (int row = 0; row < WIDTH / 2; row++) {
      mixed[2 * row] = __builtin_shuffle(rows[row], rows[row + WIDTH / 2], left);
      mixed[2 * row + 1] = __builtin_shuffle(rows[row], rows[row + WIDTH / 2], right);
    }
#pragma GCC unroll 16
    for (int row = 0; row < WIDTH; row++) rows[row] = mixed[row];
  }
}
