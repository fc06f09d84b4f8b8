// Fused relative attention, with the running softmax of Milakov and Gimelshein (2018).
#pragma once

#include <vector>

#include "attention_scores.h"

template <class Product>
class ForwardPass {
 public:
  explicit ForwardPass(const AttentionArguments& arguments)
      : call(arguments),
        tiles(arguments, BLOCK_KEYS),
        padded_width(tiles.padded_width),
        values(call.padded_keys * padded_width),
        sums(call.query_len * padded_width),
        maxima(call.query_len),
        denominators(call.query_len) {}

  void run(Size batch, Size head, Range queries) {
    tiles.start(batch, head, queries);
    call.values.with_head(batch, head, [&](auto* rows) {
      pack_right<Product>(rows, call.values.row_stride, call.key_len, call.width, values);
    });
    std::fill(sums + queries.begin * padded_width, sums + queries.end * padded_width, 0.f);
    std::fill(maxima + queries.begin, maxima + queries.end, LOWEST_SCORE);
    std::fill(denominators + queries.begin, denominators + queries.end, 0.f);

    tiles.for_each_tile(queries, [&](Range tile, Range keys) {
      for (Size query = tile.begin; query < tile.end; query++) scores_to_weights(query, query - tile.begin, keys);
      const Right rows{values + keys.begin / Product::PER_WORD * padded_width, padded_width, WIDTH};
      const Size depth = words_for<Product>(std::min(keys.end, call.key_len) - keys.begin);
      matmul<Product>({tiles.scores, tiles.score_stride, 1}, rows, sums + tile.begin * padded_width, padded_width,
                      tile.end - tile.begin, call.width, depth, true);
    });

    call.output.with_head(batch, head, [&](auto* rows) {
      for (Size query = queries.begin; query < queries.end; query++) {
        const float factor = softmax_factor(maxima[query], denominators[query]);
        for (Size at = 0; at < call.width; at += WIDTH) {
          const Floats result = load(sums + query * padded_width + at) * factor;
          store(rows + query * call.output.row_stride + at, result, call.width - at);
        }
      }
    });
  }

 private:
  const AttentionArguments& call;
  ScoreTiles<Product> tiles;
  const Size padded_width;
  Scratch<> values, sums, maxima, denominators;

  // exp(score - maximum) with dropout, as a left operand. If the maximum has grown, the earlier sums shrink to match.
  void scores_to_weights(Size query, Size index, Range keys) {
    float *row = tiles.scores + index * tiles.score_stride, *own_sums = sums + query * padded_width;
    const Size count = keys.end - keys.begin;
    const float new_maximum = std::max(maxima[query], tiles.highest[index]);
    const DropoutRow dropout(call.dropout, tiles.row_number(query));
    Floats total{};
    for (Size at = 0; at < count; at += WIDTH) {
      const Floats weights = exp_of_negative(load(row + at) - new_maximum);
      total += weights;
      store(row + at, dropout.threshold ? weights * dropout.factors(keys.begin + at) : weights);
    }
    if (Product::PER_WORD > 1) pack_left<Product>(row, count, row);
    if (denominators[query] != 0 && new_maximum != maxima[query]) {
      const Floats shrink = exp_of_negative(splat(maxima[query] - new_maximum));
      denominators[query] *= shrink[0];
      for (Size at = 0; at < padded_width; at += WIDTH) store(own_sums + at, load(own_sums + at) * shrink);
    }
    maxima[query] = new_maximum, denominators[query] += sum(total);
  }
};

template <class Product>
void attend(const AttentionArguments& call, Size threads) {
  // A head's queries are split only if there are few heads, because each part packs the keys again.
  const Size all_heads = call.batch * call.heads, wanted_parts = round_up(2 * threads, all_heads) / all_heads;
  const Size part_len = round_up(round_up(call.query_len, wanted_parts) / wanted_parts, TILE_QUERIES);
  const Size parts = round_up(call.query_len, part_len) / part_len;
  threads = std::min(threads, all_heads * parts);
  std::vector<ForwardPass<Product>> passes;
  passes.reserve(threads);
  for (Size thread = 0; thread < threads; thread++) passes.emplace_back(call);
  // Neighbouring items have the same head, so a thread seldom packs new position keys.
  for_each_item(threads, all_heads * parts, [&](Size item, int thread) {
    const Size first = item % parts * part_len;
    passes[thread].run(item / parts % call.batch, item / parts / call.batch,
                       {first, std::min(first + part_len, call.query_len)});
  });
}

// Position keys in bfloat16 show that the model runs in that dtype or in int8, so the other operands may be rounded
// too.
inline void attention_forward(const AttentionArguments& call, Size threads) {
  (call.position_keys.dtype == BFLOAT16 && HAS_FAST_BFLOAT16 ? attend<Pairs> : attend<Singles>)(call, threads);
}
