// The scores of relative attention, one tile at a time. The forward and the backward pass both use this.
//
// A tile has up to TILE_QUERIES queries and TILE_KEYS keys, so the memory is linear in length.
#pragma once

#include "functions.h"
#include "matmul.h"
#include "threads.h"

constexpr Size TILE_QUERIES = 8 * TILE_ROWS, TILE_KEYS = 512;

// [B, H, length, D], with contiguous rows.
struct Heads {
  void* data;
  Dtype dtype;
  Size batch_stride, head_stride, row_stride;

  template <class Function>
  void with_head(Size batch, Size head, Function function) const {
    with_type(data, dtype, [&](auto* typed) { function(typed + batch * batch_stride + head * head_stride); });
  }
  float* row(Size batch, Size head, Size index) const {
    return static_cast<float*>(data) + batch * batch_stride + head * head_stride + index * row_stride;
  }
};

// One query's part of the mask. attention_mask.py builds these.
struct QueryRule {
  int32_t first_key, end_key;  // It sees no key outside this range...
  int32_t own_key;             // ...and always sees this one, which lies in the range. -1 is none.
  int32_t first_column;        // A key's position key is number `first_column + key_positions[key]`.
  int32_t segment;
  int32_t permutation_row;  // -1 is none.
};

struct AttentionArguments {
  Heads queries, keys, values, position_keys, output;
  const float* biases;           // [4, H, D] for the content, position and segment terms, then s_other - s_same.
  const QueryRule* rules;        // [B, Q]
  const float* key_penalties;    // [B, padded_keys] 0, or minus infinity at padding.
  const int32_t* key_positions;  // [B, padded_keys] each rises by 0 or 1.
  const int32_t* key_segments;   // [B, padded_keys], or null.
  const uint8_t* permutation;    // [B, T, padded_keys] nonzero where hidden, or null.
  float* log_sums;               // [B, H, Q] the log of each softmax's denominator.
  Size batch, heads, query_len, key_len, padded_keys, segment_len, distances, directions, width;
  Dropout dropout;
};

// The position keys that TILE_ROWS queries need for a tile's keys. `begin` is a multiple of WIDTH.
using ColumnRange = Range;

class ScoreTiles {
 public:
  const AttentionArguments& call;
  const Size width, padded_width, position_stride;
  static constexpr Size SCORE_STRIDE = TILE_KEYS + 16;  // Not a power of two, so that rows use different cache sets.
  const float scale;

  Scratch<> content_queries, position_queries;  // [Q, padded_width] biased and scaled.
  Scratch<> segment_steps;                      // [Q] what another segment scores over the query's own.
  Scratch<> scores, by_distance;                // [TILE_QUERIES, ...] of the current tile.

  explicit ScoreTiles(const AttentionArguments& arguments)
      : call(arguments),
        width(call.width),
        padded_width(round_up(width, WIDTH)),
        position_stride(round_up(call.segment_len + TILE_KEYS + 4 * WIDTH, 32) + 16),
        scale(1 / std::sqrt(float(width))),
        content_queries(call.query_len * padded_width),
        position_queries(call.query_len * padded_width),
        segment_steps(call.query_len),
        scores(TILE_QUERIES * SCORE_STRIDE),
        by_distance(TILE_QUERIES * position_stride),
        keys_(call.padded_keys * width),
        position_keys_(round_up(call.distances, WIDTH) * width) {}

  const float* bias(Size kind) const { return call.biases + (kind * call.heads + head_) * width; }
  const QueryRule& rule(Size query) const { return call.rules[batch_ * call.query_len + query]; }
  const int32_t* key_positions() const { return call.key_positions + batch_ * call.padded_keys; }
  Size direction() const { return batch_ / (call.batch / call.directions); }
  Size row_number(Size query) const { return (batch_ * call.heads + head_) * call.query_len + query; }

  // Prepares one head of one row, for some of its queries.
  void start(Size batch, Size head, Range queries) {
    const Size last_table = table_;
    batch_ = batch, head_ = head, table_ = direction() * call.heads + head;
    call.keys.with_head(batch, head,
                        [&](auto* keys) { pack_transposed(keys, call.keys.row_stride, call.key_len, width, keys_); });
    if (table_ != last_table) {
      call.position_keys.with_head(direction(), head, [&](auto* keys) {
        pack_transposed(keys, call.position_keys.row_stride, call.distances, width, position_keys_);
      });
    }
    for (Size query = queries.begin; query < queries.end; query++) {
      Floats step{};
      for (Size at = 0; at < width; at += WIDTH) {
        auto part = [&](const float* row) { return load(row + at, width - at); };
        prefetch_ahead(call.queries.row(batch, head, query) + at, WIDTH * call.queries.row_stride * sizeof(float));
        const Floats value = part(call.queries.row(batch, head, query));
        store(content_queries + query * padded_width + at, (value + part(bias(0))) * scale);
        store(position_queries + query * padded_width + at, (value + part(bias(1))) * scale);
        if (call.key_segments) step += (value + part(bias(2))) * part(bias(3));
      }
      segment_steps[query] = sum(step) * scale;
    }
  }

  // Calls `function(queries, keys)` for each tile that has a visible key, with its `scores` filled in.
  // The keys are whole vectors. A hidden key scores minus infinity.
  template <class Function>
  void for_each_tile(Range all_queries, Function function) {
    for (Size first_key = 0; first_key < call.key_len; first_key += TILE_KEYS) {
      for (Size first = all_queries.begin; first < all_queries.end; first += TILE_QUERIES) {
        const Range queries{first, std::min(first + TILE_QUERIES, all_queries.end)};
        Range seen{call.key_len, 0};
        for (Size query = queries.begin; query < queries.end; query++) {
          seen = {std::min<Size>(seen.begin, rule(query).first_key), std::max<Size>(seen.end, rule(query).end_key)};
        }
        const Range keys{std::max(first_key, seen.begin / WIDTH * WIDTH),
                         std::min(first_key + TILE_KEYS, round_up(seen.end, WIDTH))};
        if (keys.begin >= keys.end) continue;
        fill_scores(queries, keys);
        function(queries, keys);
      }
    }
  }

  // For the TILE_ROWS queries from `first`. Columns past the last position key belong to hidden keys.
  ColumnRange columns_of(Size first, Range queries, Range keys) const {
    Size lowest = rule(first).first_column, highest = lowest;
    for (Size query = first; query < std::min(first + TILE_ROWS, queries.end); query++) {
      lowest = std::min<Size>(lowest, rule(query).first_column),
      highest = std::max<Size>(highest, rule(query).first_column);
    }
    const Size end = highest + key_positions()[keys.end - 1] + 1;
    return {(lowest + key_positions()[keys.begin]) / WIDTH * WIDTH, std::min(end, call.distances)};
  }

  // Whether the WIDTH keys from `key` have consecutive positions. Then the relative shift is only an offset.
  bool is_consecutive(Size key) const { return key_positions()[key + WIDTH - 1] - key_positions()[key] == WIDTH - 1; }

  Ints in_other_segment(const QueryRule& rule, Size key) const {
    return load_as<Ints>(call.key_segments + batch_ * call.padded_keys + key) != rule.segment;
  }

 private:
  Scratch<> keys_, position_keys_;  // Transposed.
  Size batch_ = 0, head_ = 0, table_ = -1;

  void fill_scores(Range queries, Range keys) {
    const Left content{content_queries + queries.begin * padded_width, padded_width, 1};
    const Right panels{keys_ + keys.begin * width, WIDTH, width * WIDTH};
    matmul(content, panels, scores, SCORE_STRIDE, queries.end - queries.begin, keys.end - keys.begin, width, false);
    for (Size first = queries.begin; first < queries.end; first += TILE_ROWS) {
      const auto [begin, end] = columns_of(first, queries, keys);
      const Size count = std::min<Size>(TILE_ROWS, queries.end - first);
      if (begin < end) {
        const Left position{position_queries + first * padded_width, padded_width, 1};
        const Right columns{position_keys_ + begin * width, WIDTH, width * WIDTH};
        matmul(position, columns, by_distance, position_stride, count, end - begin, width, false);
      }
      for (Size row = 0; row < count; row++) {
        const Size offset = row * position_stride + rule(first + row).first_column - begin;
        finish_row(first + row, keys, offset, scores + (first + row - queries.begin) * SCORE_STRIDE);
      }
    }
  }

  // Adds the position and segment terms to one query's content terms, and applies its mask.
  void finish_row(Size query, Range keys, Size position_offset, float* row) const {
    const QueryRule own = rule(query);
    const int32_t* positions = key_positions();
    const float *penalties = call.key_penalties + batch_ * call.padded_keys, *terms = by_distance;
    const uint8_t* hidden = nullptr;
    if (own.permutation_row >= 0)
      hidden = call.permutation + (batch_ * call.segment_len + own.permutation_row) * call.padded_keys;
    const Floats step = splat(segment_steps[query]);
    const bool has_segments = call.key_segments;
    for (Size key = keys.begin; key < keys.end; key += WIDTH, row += WIDTH) {
      Floats position_term = load(terms + (position_offset + positions[key]));
      if (!is_consecutive(key)) {
        for (int lane = 0; lane < WIDTH; lane++) position_term[lane] = terms[position_offset + positions[key + lane]];
      }
      Floats score = load(row) + position_term;
      if (has_segments) score = in_other_segment(own, key) ? score + step : score;
      const Ints slots = lane_numbers() + int32_t(key);
      const Floats minus_infinity = splat(-INFINITY);
      Floats masked = load(penalties + key) == 0 ? score : minus_infinity;
      masked = Unsigneds(slots - own.first_key) < uint32_t(own.end_key - own.first_key) ? masked : minus_infinity;
      if (hidden) masked = widen(hidden + key) == 0 ? masked : minus_infinity;
      store(row, slots == own.own_key ? score : masked);
    }
  }

  static Ints widen(const uint8_t* bytes) {
#if defined(__AVX512F__)
    return Ints(_mm512_maskz_cvtepu8_epi32(0xFFFF, load_as<__m128i>(bytes)));
#elif defined(__AVX2__)
    return Ints(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load_as<int64_t>(bytes))));
#else
    return Ints{bytes[0], bytes[1], bytes[2], bytes[3]};
#endif
  }
};
