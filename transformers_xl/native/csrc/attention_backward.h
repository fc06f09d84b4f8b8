// The gradients of fused relative attention, for float32 tensors. The weights are computed again, in tiles that span
// all keys, so that the softmax's gradient comes from whole rows as it does in PyTorch.
#pragma once

#include <vector>

#include "attention_scores.h"

// The rows of the batch are cut into groups. Each group sums its own gradients for the position keys and the biases,
// and Python adds those up. So no two threads write the same number, and the result is reproducible.
struct GradientArguments {
  AttentionArguments forward;   // Its `output` holds the gradient of the output.
  Heads queries, keys, values;  // The gradients of these.
  float* position_keys;         // [groups, H, R, D]
  float* biases;                // [groups, 4, H, D]
  Size groups;
};

class BackwardPass {
 public:
  explicit BackwardPass(const GradientArguments& arguments)
      : gradients(arguments),
        call(arguments.forward),
        tiles(call, call.padded_keys),
        width(call.width),
        padded_width(tiles.padded_width),
        keys(call.key_len * padded_width),
        transposed_values(call.padded_keys * width),
        position_keys(call.distances * padded_width),
        d_outputs(call.query_len * padded_width),
        d_scores(TILE_QUERIES * tiles.score_stride),
        d_content_queries(call.query_len * padded_width),
        d_position_queries(call.query_len * padded_width),
        d_segment_steps(call.query_len),
        d_keys(call.padded_keys * padded_width),
        d_values(call.padded_keys * padded_width),
        d_position_keys(call.distances * padded_width) {}

  void run(Size group, Size head) {
    const Size rows = call.batch / gradients.groups, direction = group * rows / (call.batch / call.directions);
    const Heads& table = call.position_keys;
    pack_right(table.row(direction, head, 0), table.row_stride, call.distances, width, position_keys);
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
  ScoreTiles<Singles> tiles;
  const Size width, padded_width;
  Scratch<> keys, transposed_values, position_keys, d_outputs, d_scores;
  Scratch<> d_content_queries, d_position_queries, d_segment_steps, d_keys, d_values, d_position_keys;

  void clear(float* rows, Size count) const { std::fill_n(rows, count * padded_width, 0.f); }
  Right rows_from(const float* rows, Size first) const { return {rows + first * padded_width, padded_width, WIDTH}; }

  void unpack(const float* rows, Size count, float* target, Size stride) const {
    for (Size row = 0; row < count; row++) std::copy_n(rows + row * padded_width, width, target + row * stride);
  }

  void start_row(Size batch, Size head) {
    tiles.start(batch, head, {0, call.query_len});
    pack_right(call.keys.row(batch, head, 0), call.keys.row_stride, call.key_len, width, keys);
    pack_transposed(call.values.row(batch, head, 0), call.values.row_stride, call.key_len, width, transposed_values);
    pack_right(call.output.row(batch, head, 0), call.output.row_stride, call.query_len, width, d_outputs);
    std::fill_n(+d_segment_steps, call.query_len, 0.f);
    clear(d_content_queries, call.query_len), clear(d_position_queries, call.query_len);
    clear(d_keys, call.padded_keys), clear(d_values, call.padded_keys);
  }

  void add_tile(Range queries, Range tile) {
    const Size first = queries.begin, rows = queries.end - first, stride = tiles.score_stride;
    const Right values{transposed_values + tile.begin * width, WIDTH, width * WIDTH};
    matmul({d_outputs + first * padded_width, padded_width, 1}, values, d_scores, stride, rows, tile.end - tile.begin,
           width, false);
    for (Size row = 0; row < rows; row++)
      through_softmax(first + row, tile, tiles.highest[row], tiles.scores + row * stride, d_scores + row * stride);

    for_each_block(tile, [&](Range block) {
      const Size count = std::min(block.end, call.key_len) - block.begin, key_offset = block.begin * padded_width;
      const float *weights = tiles.scores + (block.begin - tile.begin),
                  *d_block = d_scores + (block.begin - tile.begin);
      matmul({weights, 1, stride}, rows_from(d_outputs, first), d_values + key_offset, padded_width, count, width, rows,
             true);
      matmul({d_block, 1, stride}, rows_from(tiles.content_queries, first), d_keys + key_offset, padded_width, count,
             width, rows, true);
      matmul({d_block, stride, 1}, rows_from(keys, block.begin), d_content_queries + first * padded_width, padded_width,
             rows, width, count, true);
      add_position_term(queries, block, d_block);
    });
  }

  // Turns one query's scores into its dropped weights, and the weights' gradients into the scores' gradients.
  // If one key has all the weight, its gradient must cancel exactly, or huge queries and keys would magnify the rest.
  // So the mean gradient is summed from the same rounded numbers that it is subtracted from.
  void through_softmax(Size query, Range tile, float highest, float* row, float* d_row) {
    const DropoutRow dropout(call.dropout, tiles.row_number(query));
    const Size count = tile.end - tile.begin;
    Floats total{}, d_total{}, d_step{};
    for (Size at = 0; at < count; at += WIDTH) {
      const Floats weights = exp_of_negative(load(row + at) - highest);
      const Floats d_weights = load(d_row + at) * (dropout.threshold ? dropout.factors(tile.begin + at) : splat(1));
      store(row + at, weights), store(d_row + at, d_weights);
      total += weights, d_total += weights * d_weights;
    }
    const float factor = softmax_factor(highest, sum(total));
    const Floats d_mean = splat(sum(d_total) * factor);
    const int32_t *segments = tiles.key_segments(), own_segment = tiles.rule(query).segment;
    for (Size at = 0; at < count; at += WIDTH) {
      const Floats weights = load(row + at) * factor, d_score = weights * (load(d_row + at) - d_mean);
      store(row + at, dropout.threshold ? weights * dropout.factors(tile.begin + at) : weights);
      store(d_row + at, d_score);
      if (segments) d_step = load_as<Ints>(segments + tile.begin + at) != own_segment ? d_step + d_score : d_step;
    }
    d_segment_steps[query] = sum(d_step);
  }

  // Undoes the relative shift, which gives the gradients of the scores by distance, and multiplies those out.
  void add_position_term(Range queries, Range block, const float* d_block) {
    const Size stride = tiles.position_stride;
    ColumnRange all{call.distances, 0};
    for (Size first = queries.begin; first < queries.end; first += TILE_ROWS) {
      const ColumnRange own = tiles.columns_of(first, queries, block);
      all = {std::min(all.begin, own.begin), std::max(all.end, own.end)};
    }
    if (all.begin >= all.end) return;
    const int32_t* positions = tiles.key_positions();
    for (Size query = queries.begin; query < queries.end; query++) {
      float* row = tiles.by_distance + (query - queries.begin) * stride;
      const float* d_row = d_block + (query - queries.begin) * tiles.score_stride;
      const Size offset = tiles.rule(query).first_column - all.begin;
      std::fill_n(row, all.end - all.begin, 0.f);
      for (Size key = block.begin; key < block.end; key += WIDTH, d_row += WIDTH) {
        if (is_consecutive(positions + key)) {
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
