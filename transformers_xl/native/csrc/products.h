// The three ways to multiply. An operand is a vector of 32-bit words, and each word holds one float32, two bfloat16 or
// four int8 numbers. `add` multiplies two such vectors, and adds each word's products to one sum.
//
// Instructions that only some processors of a build have are written as assembly, behind a check at run time.
#pragma once

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__linux__)
#include <sys/auxv.h>
#endif

#include "simd.h"

#if defined(__aarch64__)
constexpr bool IS_ARM = true;
#else
constexpr bool IS_ARM = false;
#endif

// A tile of a matmul's result that fills the registers.
constexpr int TILE_ROWS = 6, TILE_VECTORS = WIDTH == 16 || IS_ARM ? 4 : 2;

struct Singles {
  using Sums = Floats;
  static constexpr int PER_WORD = 1, ROWS = TILE_ROWS;
  static void add(Floats& sums, Floats left, Floats right) { sums += left * right; }

  // Words whose numbers are neighbours in a row, of which `count` are left.
  template <class Element>
  static Floats along_row(const Element* row, Size count) {
    return load(row, count);
  }

  // Words whose numbers come from neighbouring rows, of which `rows` are left.
  template <class Element>
  static Floats across_rows(const Element* row, Size count, Size /* stride */, Size /* rows */) {
    return load(row, count);
  }
};

#if defined(__AVX512F__)
struct Pairs : Singles {
  static constexpr int PER_WORD = 2;
  static void add(Floats& sums, Floats left, Floats right) {
    Floats result = sums;
    asm("vdpbf16ps %2, %1, %0" : "+v"(result) : "v"(left), "v"(right));
    sums = result;
  }

  static Floats rounded(Floats first, Floats second) {
    asm("vcvtne2ps2bf16 %0, %1, %0" : "+v"(first) : "v"(second));
    return first;
  }

  template <class Element>
  static Floats along_row(const Element* row, Size count) {
    if (sizeof(Element) == 2 && count >= 2 * WIDTH) return load_as<Floats>(row);
    return rounded(load(row, count), load(row + WIDTH, count - WIDTH));
  }

  template <class Element>
  static Floats across_rows(const Element* row, Size count, Size stride, Size rows) {
    const Floats first = load(row, count), second = load(row + stride, rows > 1 ? count : 0);
    return rounded(shuffle<in_turn<0>>(first, second, Lanes{}), shuffle<in_turn<1>>(first, second, Lanes{}));
  }
};

// AMD's processors multiply bfloat16 twice as fast as float32. Intel's do that with AMX, which PyTorch uses.
inline const bool HAS_FAST_BFLOAT16 = [] {
  unsigned features, other;
  __builtin_cpu_init();
  return __builtin_cpu_is("amd") && __get_cpuid_count(7, 1, &features, &other, &other, &other) && features >> 5 & 1;
}();
inline const bool HAS_INT8_DOT = (__builtin_cpu_init(), __builtin_cpu_supports("avx512vnni"));
#else
using Pairs = Singles;
constexpr bool HAS_FAST_BFLOAT16 = false;
#if defined(__aarch64__) && defined(__linux__)
inline const bool HAS_INT8_DOT = getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#else
constexpr bool HAS_INT8_DOT = IS_ARM;  // Every ARM Mac has it.
#endif
#endif

// The left bytes are unsigned, except for ARM's dot product, and the right ones are signed. Without a dot product,
// pairs of products are added in 16 bits. The weights stop at 64 so that this cannot overflow.
template <bool DOT>
struct Quads : Singles {
  using Sums = Ints;
  static constexpr int PER_WORD = 4, ROWS = DOT ? TILE_ROWS : 4;

  static void add(Ints& sums, Floats left, Floats right) {
    Ints result = sums;
#if defined(__AVX512F__)
    if constexpr (DOT)
      asm("vpdpbusd %2, %1, %0" : "+v"(result) : "v"(left), "v"(right));
    else
      result += Ints(_mm512_madd_epi16(_mm512_maddubs_epi16(__m512i(left), __m512i(right)), _mm512_set1_epi16(1)));
#elif defined(__AVX2__)
    result += Ints(_mm256_madd_epi16(_mm256_maddubs_epi16(__m256i(left), __m256i(right)), _mm256_set1_epi16(1)));
#else
    using Shorts = int16_t __attribute__((vector_size(4 * WIDTH)));
    const Shorts levels = Shorts(left), weights = Shorts(right);
    const Ints pairs = Ints((levels & 255) * (weights << 8 >> 8) + (levels >> 8 & 255) * (weights >> 8));
    if constexpr (!DOT) result += (pairs << 16 >> 16) + (pairs >> 16);
#endif
#if defined(__aarch64__) && defined(__clang__)
    if constexpr (DOT) asm("sdot %0.4s, %1.16b, %2.16b" : "+w"(result) : "w"(left), "w"(right));
#elif defined(__aarch64__)  // GNU's assembler has this instruction only from version 8.2 of the architecture.
    if constexpr (DOT)
      asm(".arch armv8.2-a+dotprod\nsdot %0.4s, %1.16b, %2.16b" : "+w"(result) : "w"(left), "w"(right));
#endif
    sums = result;
  }
};

template <class Function>
inline void with_quads(Function function) {
  constexpr bool MAY_HAVE_DOT = WIDTH == 16 || IS_ARM;
  HAS_INT8_DOT ? function(Quads<MAY_HAVE_DOT>{}) : function(Quads<false>{});
}
