// Functions of single vectors and rows: exp, the activations, layer normalisation and the random draws of dropout.
#pragma once

#include "simd.h"

// For x <= 0. Minus infinity gives exactly 0, and NaN stays NaN. The relative error is below 2e-7.
inline Floats exp_of_negative(Floats x) {
  // x = n ln 2 + r. Adding 1.5 * 2^23 rounds n to an integer, and leaves that in the low bits.
  const float rounder = 12582912.f;
  const Floats shifted = x * 1.44269504089f + rounder, n = shifted - rounder;
  const Floats r = x - n * 0.693145751953125f - n * 1.42860682e-6f;
  // Taylor's series is enough, because |r| <= 0.35.
  Floats series = splat(1.f / 5040);
  for (float coefficient : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1.f, 1.f})
    series = series * r + coefficient;
  const Floats power_of_two = Floats((Unsigneds(shifted) + 127) << 23);
  return x < -87.f ? Floats{} : series * power_of_two;
}

// `ACTIVATIONS` in library.py has the same numbers.
enum Activation : Size { RELU, GELU, GELU_TANH };

inline Floats activated(Activation activation, Floats x) {
  if (activation == RELU) return x < 0 ? Floats{} : x;
  const Floats magnitude = maximum(x, -x);
  if (activation == GELU) {
    // The normal distribution's tail, by formula 7.1.26 of Abramowitz and Stegun. Its error is below 1e-7.
    const Floats t = 1 / (1 + 0.3275911f * 0.70710678f * magnitude);
    Floats series = splat(1.061405429f);
    for (float coefficient : {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f})
      series = series * t + coefficient;
    const Floats tail = 0.5f * series * t * exp_of_negative(-0.5f * x * x);
    return x * (x > 0 ? 1 - tail : tail);
  }
  // (1 + tanh(y)) / 2 is the sigmoid of 2y.
  const Floats small = exp_of_negative(-2 * 0.79788456f * magnitude * (1 + 0.044715f * x * x));
  return x * (x > 0 ? splat(1) : small) / (1 + small);
}

struct Norm {
  const float *weight, *bias;
  double epsilon;
};

inline void normalise(const Norm& norm, const float* input, float* output, Size width) {
  Floats total{}, squares{};
  for (Size at = 0; at < width; at += WIDTH) total += load(input + at, width - at);
  const float mean = sum(total) / width;
  for (Size at = 0; at < width; at += WIDTH) {
    const Floats centred = lane_numbers() < int32_t(width - at) ? load(input + at, width - at) - mean : Floats{};
    squares += centred * centred;
  }
  const float scale = 1 / std::sqrt(sum(squares) / width + float(norm.epsilon));
  for (Size at = 0; at < width; at++) output[at] = (input[at] - mean) * scale * norm.weight[at] + norm.bias[at];
}

// A draw depends only on the seed, the row and the column, so the backward pass repeats it and stores no mask.
struct Dropout {
  double probability;
  uint64_t seed;

  // The output function of SplitMix64 (Steele, Lea and Flood, 2014).
  uint32_t key_of_row(uint64_t row) const {
    uint64_t bits = seed + (row + 1) * 0x9E3779B97F4A7C15;
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
    return (bits ^ bits >> 27) * 0x94D049BB133111EB >> 32;
  }
};

struct DropoutRow {
  uint32_t key, threshold;
  float scale;

  DropoutRow(const Dropout& dropout, Size row)
      : key(dropout.key_of_row(row)),
        threshold(dropout.probability * 4294967296.),
        scale(1 / (1 - dropout.probability)) {}

  // Zero or 1 / (1 - p), for the WIDTH columns from `column`. The hash is the finaliser of MurmurHash3.
  Floats factors(Size column) const {
    Unsigneds bits = Unsigneds(lane_numbers()) * 0x9E3779B9u + (key + uint32_t(column) * 0x9E3779B9u);
    bits = (bits ^ bits >> 16) * 0x85EBCA6Bu;
    bits = (bits ^ bits >> 13) * 0xC2B2AE35u;
    return bits >= threshold ? splat(scale) : Floats{};
  }
};
