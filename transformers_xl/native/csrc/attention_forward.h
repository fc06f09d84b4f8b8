// Fused relative attention, with the running softmax of Milakov and Gimelshein (2018).
#pragma once

#include <vector>

#include "attention_scores.h"

class ForwardPass {
 public:
  explicit ForwardPass(const AttentionArguments& arguments)
      : call(arguments),
        tiles(arguments),
        padded_width(tiles.padded_width),
        values(call.padded_keys * padded_width),
        sums(call.query_len * padded_width),
        maxima(call.query_len),
        denominators(call.query_len) {}

  void run(Size batch, Size head, Range queries) {
    tiles.start(batch, head, queries);
    call.values.with_head(
        batch, head, [&](auto* rows) { pack_rows(rows, call.values.row_stride, call.key_len, call.width, values); });
    std::fill(sums + queries.begin * padded_width, sums + queries.end * padded_width, 0.f);
    std::fill(maxima + queries.begin, maxima + queries.end, -1e30f);  // Finite, so that no difference is NaN.
    std::fill(denominators + queries.begin, denominators + queries.end, 0.f);

    tiles.for_each_tile(queries, [&](Range tile, Range keys) {
      for (Size query = tile.begin; query < tile.end; query++) {
        scores_to_weights(query, keys, tiles.scores + (query - tile.begin) * tiles.SCORE_STRIDE);
      }
      const Size end = std::min(keys.end, call.key_len), step = 128;  // So many values stay in the L1 cache.
      for (Size key = keys.begin; key < end; key += step) {
        const Left weights{tiles.scores + (key - keys.begin), tiles.SCORE_STRIDE, 1};
        const Right rows{values + key * padded_width, padded_width, WIDTH};
        matmul(weights, rows, sums + tile.begin * padded_width, padded_width, tile.end - tile.begin, call.width,
               std::min(step, end - key), true);
      }
    });

    for (Size query = queries.begin; query < queries.end; query++) {
      const float denominator =
          denominators[query] == 0 ? 1 : denominators[query];  // A query that sees nothing gets 0.
      for (Size at = 0; at < call.width; at += WIDTH) {
        store(call.output.row(batch, head, query) + at, load(sums + query * padded_width + at) * (1 / denominator),
              call.width - at);
      }
      call.log_sums[tiles.row_number(query)] = maxima[query] + std::log(denominator);
    }
  }

 private:
  const AttentionArguments& call;
  ScoreTiles tiles;
  const Size padded_width;
  Scratch<> values, sums, maxima, denominators;

  // exp(score - maximum) with dropout. If the maximum has grown, what was summed before shrinks to match.
  void scores_to_weights(Size query, Range keys, float* row) {
    const Size count = keys.end - keys.begin;
    Floats highest = splat(maxima[query]), total{};
    for (Size at = 0; at < count; at += WIDTH) highest = maximum(load(row + at), highest);
    const float new_maximum = largest(highest);
    const DropoutRow dropout(call.dropout, tiles.row_number(query));
    for (Size at = 0; at < count; at += WIDTH) {
      const Floats weights = exp_of_negative(load(row + at) - new_maximum);
      total += weights;
      store(row + at, dropout.threshold ? weights * dropout.factors(keys.begin + at) : weights);
    }
    if (denominators[query] != 0 && new_maximum != maxima[query]) {
      const float shrink = std::exp(maxima[query] - new_maximum);
      denominators[query] *= shrink;
      for (Size at = 0; at < padded_width; at++) sums[query * padded_width + at] *= shrink;
    }
    maxima[query] = new_maximum, denominators[query] += sum(total);
  }
};

inline void attention_forward(const AttentionArguments& call, Size threads) {
  // A head's queries are split only if there are few heads, because each part packs the keys again.
  const Size all_heads = call.batch * call.heads, wanted_parts = round_up(2 * threads, all_heads) / all_heads;
  const Size part_len = round_up(round_up(call.query_len, wanted_parts) / wanted_parts, TILE_QUERIES);
  const Size parts = round_up(call.query_len, part_len) / part_len;
  threads = std::min(threads, all_heads * parts);
  std::vector<ForwardPass> passes;
  passes.reserve(threads);
  for (Size thread = 0; thread < threads; thread++) passes.emplace_back(call);
  // Neighbouring items have the same head, so a thread seldom packs new position keys.
  for_each_item(threads, all_heads * parts, [&](Size item, int thread) {
    const Size first = item % parts * part_len;
    passes[thread].run(item / parts % call.batch, item / parts / call.batch,
                       {first, std::min(first + part_len, call.query_len)});
  });
}
