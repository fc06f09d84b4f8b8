// The scores of relative attention, one tile at a time. The forward and the backward pass both use this.
//
// A tile has up to TILE_QUERIES queries, so the memory is linear in length.
#pragma once

#include <cfloat>

#include "functions.h"
#include "matmul.h"
#include "threads.h"

constexpr Size TILE_QUERIES = 8 * TILE_ROWS, BLOCK_KEYS = 512;

// Calls `function(keys)` for blocks of keys, whose operands stay in the L2 cache.
template <class Function>
void for_each_block(Range keys, Function function) {
  for (Size key = keys.begin; key < keys.end; key += BLOCK_KEYS)
    function(Range{key, std::min(key + BLOCK_KEYS, keys.end)});
}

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

// One query's part of the mask. attention.py builds these.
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
  Size batch, heads, query_len, key_len, padded_keys, segment_len, distances, directions, width;
  Dropout dropout;
  volatile Size is_cancelled;  // Another thread sets this after Ctrl-C. The result is then not used.
};

// The position keys that TILE_ROWS queries need for a block of keys. `begin` is a multiple of WIDTH.
using ColumnRange = Range;

// The score of a visible key is at least this, so that an overflow differs from a hidden key's minus infinity.
constexpr float LOWEST_SCORE = -FLT_MAX;

// The factor that normalises a query's weights exp(score - highest). A query that sees nothing gets zeros, and one
// whose scores all overflowed gets NaN, as on the plain path.
inline float softmax_factor(float highest, float total) {
  return total == 0 ? 0 : highest == LOWEST_SCORE ? NAN : 1 / total;
}

// Whether these WIDTH keys have consecutive positions. Then the relative shift is only an offset.
inline bool is_consecutive(const int32_t* positions) { return positions[WIDTH - 1] - positions[0] == WIDTH - 1; }

template <class Product>
class ScoreTiles {
 public:
  const AttentionArguments& call;
  const Size width, padded_width, words, tile_keys;
  const Size score_stride, position_stride;  // Odd numbers of cache lines, so that rows use different cache sets.
  const float scale;

  Scratch<> content_queries, position_queries;  // [Q, padded_width] biased and scaled, as left operands.
  Scratch<> segment_steps;                      // [Q] what another segment scores over the query's own.
  Scratch<> scores, by_distance;                // [TILE_QUERIES, ...] of the current tile.
  float highest[TILE_QUERIES];                  // Of each row of `scores`.

  ScoreTiles(const AttentionArguments& arguments, Size most_keys)
      : call(arguments),
        width(call.width),
        padded_width(round_up(width, WIDTH)),
        words(words_for<Product>(width)),
        tile_keys(std::min(most_keys, call.padded_keys)),
        score_stride(round_up(tile_keys, 32) + 16),
        position_stride(round_up(call.segment_len + BLOCK_KEYS + 4 * WIDTH, 32) + 16),
        scale(1 / std::sqrt(float(width))),
        content_queries(call.query_len * padded_width),
        position_queries(call.query_len * padded_width),
        segment_steps(call.query_len),
        scores(TILE_QUERIES * score_stride),
        by_distance(TILE_QUERIES * position_stride),
        keys_(call.padded_keys * words),
        position_keys_(round_up(call.distances, WIDTH) * words) {}

  const float* bias(Size kind) const { return call.biases + (kind * call.heads + head_) * width; }
  const QueryRule& rule(Size query) const { return call.rules[batch_ * call.query_len + query]; }
  const int32_t* key_positions() const { return call.key_positions + batch_ * call.padded_keys; }
  Size direction() const { return batch_ / (call.batch / call.directions); }
  Size row_number(Size query) const { return (batch_ * call.heads + head_) * call.query_len + query; }

  // Prepares one head of one row, for some of its queries.
  void start(Size batch, Size head, Range queries) {
    const Size last_table = table_;
    batch_ = batch, head_ = head, table_ = direction() * call.heads + head;
    call.keys.with_head(batch, head, [&](auto* keys) {
      pack_transposed<Product>(keys, call.keys.row_stride, call.key_len, width, keys_);
    });
    if (table_ != last_table) {
      call.position_keys.with_head(direction(), head, [&](auto* keys) {
        pack_transposed<Product>(keys, call.position_keys.row_stride, call.distances, width, position_keys_);
      });
    }
    call.queries.with_head(batch, head, [&](auto* rows) {
      for (Size query = queries.begin; query < queries.end; query++)
        start_query(query, rows + query * call.queries.row_stride);
    });
  }

  // Calls `function(queries, keys)` for each tile that has a visible key, with its `scores` filled in.
  // The keys are whole vectors. A hidden key scores minus infinity.
  template <class Function>
  void for_each_tile(Range all_queries, Function function) {
    for (Size first_key = 0; first_key < call.key_len; first_key += tile_keys) {
      for (Size first = all_queries.begin; first < all_queries.end && !call.is_cancelled; first += TILE_QUERIES) {
        const Range queries{first, std::min(first + TILE_QUERIES, all_queries.end)};
        Range seen{call.key_len, 0};
        for (Size query = queries.begin; query < queries.end; query++) {
          seen = {std::min<Size>(seen.begin, rule(query).first_key), std::max<Size>(seen.end, rule(query).end_key)};
        }
        const Range keys{std::max(first_key, seen.begin / WIDTH * WIDTH),
                         std::min(first_key + tile_keys, round_up(seen.end, WIDTH))};
        if (keys.begin >= keys.end) continue;
        std::fill_n(highest, TILE_QUERIES, LOWEST_SCORE);
        for_each_block(keys, [&](Range block) { fill_scores(queries, block, scores + (block.begin - keys.begin)); });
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

  // Null without segment ids.
  const int32_t* key_segments() const {
    return call.key_segments ? call.key_segments + batch_ * call.padded_keys : nullptr;
  }

 private:
  Scratch<> keys_, position_keys_;  // Transposed.
  Size batch_ = 0, head_ = 0, table_ = -1;

  template <class Element>
  void start_query(Size query, const Element* row) {
    float *content = content_queries + query * padded_width, *position = position_queries + query * padded_width;
    Floats step{};
    for (Size at = 0; at < width; at += WIDTH) {
      auto part = [&](const auto* all) { return load(all + at, width - at); };
      prefetch_ahead(row + at, 16 * call.queries.row_stride * sizeof(Element));
      const Floats value = part(row);
      store(content + at, (value + part(bias(0))) * scale), store(position + at, (value + part(bias(1))) * scale);
      if (call.key_segments) step += (value + part(bias(2))) * part(bias(3));
    }
    if (Product::PER_WORD > 1)
      pack_left<Product>(content, width, content), pack_left<Product>(position, width, position);
    // A term that is not finite spoils every key, also on the plain path, where the query's own segment has one too.
    segment_steps[query] = sum(step) * scale;
    if (!std::isfinite(segment_steps[query])) store(content, splat(NAN));
  }

  void fill_scores(Range queries, Range keys, float* block) {
    const Left content{content_queries + queries.begin * padded_width, padded_width, 1};
    const Right panels{keys_ + keys.begin * words, WIDTH, words * WIDTH};
    matmul<Product>(content, panels, block, score_stride, queries.end - queries.begin, keys.end - keys.begin, words,
                    false);
    for (Size first = queries.begin; first < queries.end; first += TILE_ROWS) {
      const auto [begin, end] = columns_of(first, queries, keys);
      const Size count = std::min<Size>(TILE_ROWS, queries.end - first);
      if (begin < end) {
        const Left position{position_queries + first * padded_width, padded_width, 1};
        const Right columns{position_keys_ + begin * words, WIDTH, words * WIDTH};
        matmul<Product>(position, columns, by_distance, position_stride, count, end - begin, words, false);
      }
      for (Size row = 0, index = first - queries.begin; row < count; row++, index++) {
        const Size offset = row * position_stride + rule(first + row).first_column - begin;
        highest[index] = std::max(highest[index], finish_row(first + row, keys, offset, block + index * score_stride));
      }
    }
  }

  // Adds the position and segment terms to one query's content terms, applies its mask, and returns the highest score.
  float finish_row(Size query, Range keys, Size position_offset, float* row) const {
    const QueryRule own = rule(query);
    const int32_t *positions = key_positions(), *segments = key_segments();
    const float *penalties = call.key_penalties + batch_ * call.padded_keys, *terms = by_distance;
    const uint8_t* hidden = nullptr;
    if (own.permutation_row >= 0)
      hidden = call.permutation + (batch_ * call.segment_len + own.permutation_row) * call.padded_keys;
    const Floats step = splat(segment_steps[query]), minus_infinity = splat(-INFINITY);
    Floats most = splat(LOWEST_SCORE);
    Ints slots = lane_numbers() + int32_t(keys.begin);
    for (Size key = keys.begin; key < keys.end; key += WIDTH, row += WIDTH, slots += WIDTH) {
      Floats position_term = load(terms + (position_offset + positions[key]));
      if (__builtin_expect(!is_consecutive(positions + key), false)) {
        for (int lane = 0; lane < WIDTH; lane++) position_term[lane] = terms[position_offset + positions[key + lane]];
      }
      Floats score = load(row) + position_term;
      if (segments) score = load_as<Ints>(segments + key) != own.segment ? score + step : score;
      score = maximum(splat(LOWEST_SCORE), score);
      Floats masked = load(penalties + key) == 0 ? score : minus_infinity;
      masked = Unsigneds(slots - own.first_key) < uint32_t(own.end_key - own.first_key) ? masked : minus_infinity;
      if (hidden) masked = widen(hidden + key) == 0 ? masked : minus_infinity;
      masked = slots == own.own_key ? score : masked;
      store(row, masked), most = maximum(masked, most);
    }
    return largest(most);
  }
};
