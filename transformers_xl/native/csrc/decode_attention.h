// Attention for one new token, in one head of one row. XLNet's two streams share one pass over the KV cache.
#pragma once

#include "functions.h"

// One stream's query in one head. Each array has `padded_width` or `round_up(slots, WIDTH)` entries.
struct StepQuery {
  const float *content, *position;  // Biased and scaled, and followed by zeros.
  const int32_t* columns;           // [slots] each slot's position key, or -1 if it is hidden.
  float* scores;
  float* output;  // [width]
};

// Turns the scores into unnormalised weights, and returns the factor that normalises them.
inline float softmax_in_place(float* scores, Size slots) {
  std::fill(scores + slots, scores + round_up(slots, WIDTH), -INFINITY);
  Floats highest = splat(-INFINITY), total{};
  for (Size at = 0; at < slots; at += WIDTH) highest = maximum(load(scores + at), highest);
  const float shift = largest(highest);
  for (Size at = 0; at < slots; at += WIDTH) {
    const Floats weights = exp_of_negative(load(scores + at) - shift);
    total += weights;
    store(scores + at, weights);
  }
  return 1 / sum(total);
}

// `keys` and `values` are [slots, width], and `position_keys` is [distances, width].
// FIXED_WIDTH is the head's width if that is known when compiling, or else 0.
template <int QUERIES, int FIXED_WIDTH, class Element>
void attend_one_step(const StepQuery* queries, const Element* keys, const Element* values, const Element* position_keys,
                     Size slots, Size any_width) {
  const Size width = FIXED_WIDTH ? FIXED_WIDTH : any_width;
  for (Size slot = 0; slot < slots; slot++) {
#pragma GCC unroll 2
    for (int index = 0; index < QUERIES; index++) {
      const StepQuery& query = queries[index];
      const Size column = query.columns[slot];
      Floats content{}, position{};
      for (Size at = 0; column >= 0 && at < width; at += WIDTH) {
        const Element *key = keys + slot * width + at, *position_key = position_keys + column * width + at;
        if (index == 0) prefetch_ahead(key), prefetch_ahead(position_key);
        content += load(query.content + at) * load(key, width - at);
        position += load(query.position + at) * load(position_key, width - at);
      }
      query.scores[slot] = column >= 0 ? sum(content + position) : -INFINITY;
    }
  }
  float factors[QUERIES];
  for (int index = 0; index < QUERIES; index++) {
    const StepQuery& query = queries[index];
    const bool sees_any = std::any_of(query.columns, query.columns + slots, [](int32_t column) { return column >= 0; });
    if (!sees_any) std::fill_n(query.scores, slots, 0.f);
    factors[index] = sees_any ? softmax_in_place(query.scores, slots) : 0;
  }

  // The two halves of the slots are read side by side, because one stream of reads cannot fill the memory bus.
  constexpr int VECTORS = 4;
  const Size half = (slots + 1) / 2;
  for (Size first = 0; first < width; first += VECTORS * WIDTH) {
    Floats sums[QUERIES][VECTORS] = {};
    auto add = [&](Size slot) __attribute__((always_inline)) {
#pragma GCC unroll 4
      for (int vector = 0; vector < VECTORS; vector++) {
        const Size at = first + vector * WIDTH;
        if (at >= width) break;
        prefetch_ahead(values + slot * width + at);
        const Floats value = load(values + slot * width + at, width - at);
#pragma GCC unroll 2
        for (int index = 0; index < QUERIES; index++) sums[index][vector] += queries[index].scores[slot] * value;
      }
    };
    for (Size slot = 0; slot < half; slot++) {
      add(slot);
      if (half + slot < slots) add(half + slot);
    }
#pragma GCC unroll 2
    for (int index = 0; index < QUERIES; index++) {
#pragma GCC unroll 4
      for (int vector = 0; vector < VECTORS; vector++) {
        const Size at = first + vector * WIDTH;
        if (at < width) store(queries[index].output + at, sums[index][vector] * factors[index], width - at);
      }
    }
  }
}
