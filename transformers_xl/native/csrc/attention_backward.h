// The gradients of fused relative attention. Each tile's weights are computed again from the saved log-sums.
#pragma once

#include <vector>

#include "attention_scores.h"

// The rows of the batch are cut into groups. Each group sums its own gradients for the position keys and the biases,
// and Python adds those up. So no two threads write the same number, and the result is reproducible.
struct GradientArguments {
  AttentionArguments forward;
  Heads output, queries, keys, values;  // The gradients of these.
  float* position_keys;                 // [groups, H, R, D]
  float* biases;                        // [groups, 4, H, D]
  Size groups;
};

class BackwardPass {
 public:
  explicit BackwardPass(const GradientArguments& arguments)
      : gradients(arguments),
        call(arguments.forward),
        tiles(call),
        width(call.width),
        padded_width(tiles.padded_width),
        keys(call.key_len * padded_width),
        transposed_values(call.padded_keys * width),
        position_keys(call.distances * padded_width),
        d_outputs(call.query_len * padded_width),
        output_products(call.query_len),
        d_scores(TILE_QUERIES * tiles.SCORE_STRIDE),
        d_content_queries(call.query_len * padded_width),
        d_position_queries(call.query_len * padded_width),
        d_segment_steps(call.query_len),
        d_keys(call.padded_keys * padded_width),
        d_values(call.padded_keys * padded_width),
        d_position_keys(call.distances * padded_width) {}

  void run(Size group, Size head) {
    const Size rows = call.batch / gradients.groups, direction = group * rows / (call.batch / call.directions);
    call.position_keys.with_head(direction, head, [&](auto* source) {
      pack_rows(source, call.position_keys.row_stride, call.distances, width, position_keys);
    });
    clear(d_position_keys, call.distances);
    float* d_biases = gradients.biases + (group * 4 * call.heads + head) * width;
    for (Size batch = group * rows; batch < (group + 1) * rows; batch++) {
      start_row(batch, head);
      tiles.for_each_tile({0, call.query_len}, [&](Range queries, Range tile_keys) { add_tile(queries, tile_keys); });
      finish_row(batch, head, d_biases);
    }
    unpack(d_position_keys, call.distances,
           gradients.position_keys + (group * call.heads + head) * call.distances * width, width);
  }

 private:
  const GradientArguments& gradients;
  const AttentionArguments& call;
  ScoreTiles tiles;
  const Size width, padded_width;
  Scratch<> keys, transposed_values, position_keys, d_outputs, output_products, d_scores;
  Scratch<> d_content_queries, d_position_queries, d_segment_steps, d_keys, d_values, d_position_keys;

  void clear(float* rows, Size count) const { std::fill_n(rows, count * padded_width, 0.f); }
  Right rows_from(const float* rows, Size first) const { return {rows + first * padded_width, padded_width, WIDTH}; }

  void unpack(const float* rows, Size count, float* target, Size stride) const {
    for (Size row = 0; row < count; row++) std::copy_n(rows + row * padded_width, width, target + row * stride);
  }

  void start_row(Size batch, Size head) {
    tiles.start(batch, head, {0, call.query_len});
    call.keys.with_head(batch, head,
                        [&](auto* source) { pack_rows(source, call.keys.row_stride, call.key_len, width, keys); });
    call.values.with_head(batch, head, [&](auto* source) {
      pack_transposed(source, call.values.row_stride, call.key_len, width, transposed_values);
    });
    pack_rows(gradients.output.row(batch, head, 0), gradients.output.row_stride, call.query_len, width, d_outputs);
    for (Size query = 0; query < call.query_len; query++) {
      Floats product{};
      for (Size at = 0; at < width; at += WIDTH) {
        product +=
            load(call.output.row(batch, head, query) + at, width - at) * load(d_outputs + query * padded_width + at);
      }
      output_products[query] = sum(product), d_segment_steps[query] = 0;
    }
    clear(d_content_queries, call.query_len), clear(d_position_queries, call.query_len);
    clear(d_keys, call.padded_keys), clear(d_values, call.padded_keys);
  }

  void add_tile(Range queries, Range tile) {
    const Size first = queries.begin, rows = queries.end - first, stride = tiles.SCORE_STRIDE;
    const Size count = std::min(tile.end, call.key_len) - tile.begin;
    const Right values{transposed_values + tile.begin * width, WIDTH, width * WIDTH};
    matmul({d_outputs + first * padded_width, padded_width, 1}, values, d_scores, stride, rows, count, width, false);
    for (Size row = 0; row < rows; row++)
      through_softmax(first + row, tile, tiles.scores + row * stride, d_scores + row * stride);

    const Size key_offset = tile.begin * padded_width;
    matmul({tiles.scores, 1, stride}, rows_from(d_outputs, first), d_values + key_offset, padded_width, count, width,
           rows, true);
    matmul({d_scores, 1, stride}, rows_from(tiles.content_queries, first), d_keys + key_offset, padded_width, count,
           width, rows, true);
    matmul({d_scores, stride, 1}, rows_from(keys, tile.begin), d_content_queries + first * padded_width, padded_width,
           rows, width, count, true);
    add_position_term(queries, tile);
  }

  // Turns one query's scores into its dropped weights, and the weights' gradients into the scores' gradients.
  void through_softmax(Size query, Range tile, float* scores, float* d_row) {
    const DropoutRow dropout(call.dropout, tiles.row_number(query));
    const float log_sum = call.log_sums[tiles.row_number(query)], product = output_products[query];
    const QueryRule rule = tiles.rule(query);
    Floats d_step{};
    for (Size key = tile.begin; key < tile.end; key += WIDTH, scores += WIDTH, d_row += WIDTH) {
      const Floats weights = exp_of_negative(load(scores) - log_sum);
      const Floats dropped = dropout.threshold ? weights * dropout.factors(key) : weights;
      const Floats d_score = dropped * load(d_row) - weights * product;
      store(scores, dropped), store(d_row, d_score);
      if (call.key_segments) d_step = tiles.in_other_segment(rule, key) ? d_step + d_score : d_step;
    }
    d_segment_steps[query] += sum(d_step);
  }

  // Undoes the relative shift, which gives the gradients of the scores by distance, and multiplies those out.
  void add_position_term(Range queries, Range tile) {
    const Size stride = tiles.position_stride;
    ColumnRange all{call.distances, 0};
    for (Size first = queries.begin; first < queries.end; first += TILE_ROWS) {
      const ColumnRange own = tiles.columns_of(first, queries, tile);
      all = {std::min(all.begin, own.begin), std::max(all.end, own.end)};
    }
    if (all.begin >= all.end) return;
    const int32_t* positions = tiles.key_positions();
    for (Size query = queries.begin; query < queries.end; query++) {
      float* row = tiles.by_distance + (query - queries.begin) * stride;
      const float* d_row = d_scores + (query - queries.begin) * tiles.SCORE_STRIDE;
      const Size offset = tiles.rule(query).first_column - all.begin;
      std::fill_n(row, all.end - all.begin, 0.f);
      for (Size key = tile.begin; key < tile.end; key += WIDTH, d_row += WIDTH) {
        if (tiles.is_consecutive(key)) {
          float* target = row + (offset + positions[key]);
          store(target, load(target) + load(d_row));
        } else {
          for (int lane = 0; lane < WIDTH; lane++) row[offset + positions[key + lane]] += d_row[lane];
        }
      }
    }
    const Size rows = queries.end - queries.begin, count = all.end - all.begin;
    float *d_queries = d_position_queries + queries.begin * padded_width,
          *d_columns = d_position_keys + all.begin * padded_width;
    matmul({tiles.by_distance, stride, 1}, rows_from(position_keys, all.begin), d_queries, padded_width, rows, width,
           count, true);
    matmul({tiles.by_distance, 1, stride}, rows_from(tiles.position_queries, queries.begin), d_columns, padded_width,
           count, width, rows, true);
  }

  void finish_row(Size batch, Size head, float* d_biases) {
    unpack(d_keys, call.key_len, gradients.keys.row(batch, head, 0), gradients.keys.row_stride);
    unpack(d_values, call.key_len, gradients.values.row(batch, head, 0), gradients.values.row_stride);
    for (Size at = 0; at < width; at += WIDTH) {
      auto part = [&](const float* row) { return load(row + at, width - at); };
      Floats totals[4] = {};
      for (Size query = 0; query < call.query_len; query++) {
        const Floats content = load(d_content_queries + query * padded_width + at) * tiles.scale;
        const Floats position = load(d_position_queries + query * padded_width + at) * tiles.scale;
        const float d_step = d_segment_steps[query] * tiles.scale;
        const Floats segment = d_step * part(tiles.bias(3));
        store(gradients.queries.row(batch, head, query) + at, content + position + segment, width - at);
        totals[0] += content, totals[1] += position, totals[2] += segment;
        totals[3] += d_step * (part(call.queries.row(batch, head, query)) + part(tiles.bias(2)));
      }
      for (int kind = 0; kind < 4; kind++) {
        float* target = d_biases + kind * call.heads * width;
        store(target + at, part(target) + totals[kind], width - at);
      }
    }
  }
};

inline void attention_backward(const GradientArguments& gradients, Size threads) {
  const Size items = gradients.groups * gradients.forward.heads;
  threads = std::min(threads, items);
  std::vector<BackwardPass> passes;
  passes.reserve(threads);
  for (Size thread = 0; thread < threads; thread++) passes.emplace_back(gradients);
  for_each_item(threads, items,
                [&](Size item, int thread) { passes[thread].run(item % gradients.groups, item / gradients.groups); });
}
