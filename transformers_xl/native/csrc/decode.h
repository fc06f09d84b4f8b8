// One decoding step through all layers of either model, in one parallel region. It computes what `decode_step` in
// modeling/fast/decoder.py does.
#pragma once

#include "decode_attention.h"
#include "elementwise.h"
#include "few_rows.h"

struct LayerWeights {
  Matrix projections[3];  // For the queries, the keys and the values.
  Matrix output, widen, narrow;
  Matrix positions;  // Only `fingerprint` reads it.
  Norm attention_norm, feed_forward_norm;
  const float *content_bias, *position_bias;  // [H, D]
  Activation activation;
  Size pre_norm;
};

// The new token goes into slot `start + slots - 1` of the buffers.
struct LayerBuffers {
  float* states;        // [B, capacity, C]
  void *keys, *values;  // [B, H, capacity, D]
  void* position_keys;  // [H, distances, D]
  Dtype dtype;          // Of those three.
  Size capacity, start;
};

struct DecodeArguments {
  const LayerWeights* weights;
  const LayerBuffers* buffers;
  float* hidden;           // [B, streams, C] the input, which becomes the output. The content stream comes first.
  const int32_t* columns;  // [B, streams, slots] each slot's position key, or -1 if it is hidden.
  Size layers, batch, streams, model_width, heads, head_width, inner_width, slots, distances;
};

class DecodeStep {
 public:
  DecodeStep(const DecodeArguments& arguments, Size threads)
      : call(arguments),
        rows(call.batch * call.streams),
        all_heads(call.heads * call.head_width),
        padded_width(round_up(call.head_width, WIDTH)),
        per_query(2 * padded_width + round_up(call.slots, WIDTH)),
        linear(rows, std::max({call.model_width, all_heads, call.inner_width}), threads),
        normalised(rows * call.model_width),
        projected(3 * rows * all_heads),
        attended(rows * all_heads),
        inner(rows * call.inner_width),
        update(rows * call.model_width),
        attention_scratch(threads * call.streams * per_query) {}

  void run(Thread thread) const {
    for (Size depth = 0; depth < call.layers; depth++) {
      const LayerWeights& layer = call.weights[depth];
      const LayerBuffers& buffers = call.buffers[depth];
      const Range own = thread.share(call.batch);
      for (Size row = own.begin; row < own.end; row++) {
        float* state = buffers.states + (row * buffers.capacity + buffers.start + call.slots - 1) * call.model_width;
        std::copy_n(call.hidden + row * call.streams * call.model_width, call.model_width, state);
      }

      const float* input = sublayer_input(layer, layer.attention_norm, thread);
      for (int part = 0; part < 3; part++)
        linear.run(layer.projections[part], input, projected + part * rows * all_heads, thread);
      thread.barrier();
      const Range items = thread.share(call.batch * call.heads);
      for (Size item = items.begin; item < items.end; item++)
        attend(layer, buffers, item % call.batch, item / call.batch, thread);
      thread.barrier();
      linear.run(layer.output, attended, update, thread);
      add_update(layer, layer.attention_norm, thread);

      linear.run(layer.widen, sublayer_input(layer, layer.feed_forward_norm, thread), inner, thread);
      thread.barrier();
      activate_range<float>(layer.activation, inner, thread.share(rows * call.inner_width, WIDTH));
      thread.barrier();
      linear.run(layer.narrow, inner, update, thread);
      add_update(layer, layer.feed_forward_norm, thread);
    }
  }

 private:
  const DecodeArguments& call;
  const Size rows, all_heads, padded_width, per_query;
  const FewRowsLinear linear;
  Scratch<> normalised, projected, attended, inner, update, attention_scratch;

  const float* sublayer_input(const LayerWeights& layer, const Norm& norm, Thread thread) const {
    if (!layer.pre_norm) return call.hidden;
    const Range own = thread.share(rows);
    for (Size row = own.begin; row < own.end; row++) {
      normalise(norm, call.hidden + row * call.model_width, normalised + row * call.model_width, call.model_width);
    }
    thread.barrier();
    return normalised;
  }

  // The residual connection, and the norm after it if the layer has it there.
  void add_update(const LayerWeights& layer, const Norm& norm, Thread thread) const {
    thread.barrier();
    const Range own = thread.share(rows);
    for (Size row = own.begin; row < own.end; row++) {
      float* state = call.hidden + row * call.model_width;
      for (Size at = 0; at < call.model_width; at++) state[at] += update[row * call.model_width + at];
      if (!layer.pre_norm) normalise(norm, state, state, call.model_width);
    }
    thread.barrier();
  }

  void attend(const LayerWeights& layer, const LayerBuffers& buffers, Size batch, Size head, Thread thread) const {
    const Size width = call.head_width, head_offset = head * width;
    const float scale = 1 / std::sqrt(float(width));
    StepQuery queries[2];
    for (Size stream = 0; stream < call.streams; stream++) {
      const Size row = batch * call.streams + stream;
      float* scratch = attention_scratch + (thread.index * call.streams + stream) * per_query;
      for (Size at = 0; at < width; at += WIDTH) {
        auto part = [&](const float* all) { return load(all + head_offset + at, width - at); };
        store(scratch + at, (part(projected + row * all_heads) + part(layer.content_bias)) * scale);
        store(scratch + padded_width + at, (part(projected + row * all_heads) + part(layer.position_bias)) * scale);
      }
      float* output = attended + row * all_heads + head_offset;
      queries[stream] = {scratch, scratch + padded_width, call.columns + row * call.slots, scratch + 2 * padded_width,
                         output};
    }
    with_type(buffers.keys, buffers.dtype, [&](auto* all_keys) {
      using Element = std::remove_pointer_t<decltype(all_keys)>;
      const Size window = ((batch * call.heads + head) * buffers.capacity + buffers.start) * width;
      Element *keys = all_keys + window, *values = static_cast<Element*>(buffers.values) + window;
      const float* new_key = projected + (rows + batch * call.streams) * all_heads + head_offset;
      for (Size at = 0; at < width; at += WIDTH) {
        const Size count = width - at, target = (call.slots - 1) * width + at;
        store(keys + target, load(new_key + at, count), count);
        store(values + target, load(new_key + rows * all_heads + at, count), count);
      }
      // Nearly every model has heads of width 64, and the loops are much shorter if the compiler knows that.
      auto one = width == 64 ? attend_one_step<1, 64, Element> : attend_one_step<1, 0, Element>;
      auto two = width == 64 ? attend_one_step<2, 64, Element> : attend_one_step<2, 0, Element>;
      const Element* position_keys = static_cast<Element*>(buffers.position_keys) + head * call.distances * width;
      (call.streams == 1 ? one : two)(queries, keys, values, position_keys, call.slots, width);
    });
  }
};

inline void decode(const DecodeArguments& call, Size threads) {
  const DecodeStep step(call, threads);
  in_parallel(threads, [&](Thread thread) { step.run(thread); });
}

struct FingerprintArguments {
  const LayerWeights* weights;
  const float* probe;  // [C]
  float* output;       // [layers, 3, H * D]
  Size layers, model_width, all_heads;
};

// Each layer's key, value and position key for one input, as in `Decoder.fingerprint`.
inline void fingerprint(const FingerprintArguments& call, Size threads) {
  const FewRowsLinear linear(1, std::max(call.model_width, call.all_heads), threads);
  const Scratch<> normalised(threads * call.model_width);
  in_parallel(threads, [&](Thread thread) {
    float* own = normalised + thread.index * call.model_width;
    for (Size depth = 0; depth < call.layers; depth++) {
      const LayerWeights& layer = call.weights[depth];
      if (layer.pre_norm) normalise(layer.attention_norm, call.probe, own, call.model_width);
      float* output = call.output + 3 * depth * call.all_heads;
      linear.run(layer.projections[1], layer.pre_norm ? own : call.probe, output, thread);
      linear.run(layer.projections[2], layer.pre_norm ? own : call.probe, output + call.all_heads, thread);
      linear.run(layer.positions, call.probe, output + 2 * call.all_heads, thread);
    }
  });
}
