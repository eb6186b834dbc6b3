// Up to kMaxRows consecutive rows of a step, on their way through all layers. Each member of the team has its own
// Pass, and all make the same calls.
#pragma once

#include "decoder.h"

namespace inc {

// The rows that one MLP takes.
struct Share {
  const Mlp* mlp;
  int64_t first, count;  // In the list of assignments.
};

struct Assignment {
  int32_t row, expert;
  float weight;
};

// Memory that the team shares. All of it is reserved before the team starts.
struct Workspace {
  Stage outer, inner;
  Scratch<float> projected;  // [rows, queries + keys + values]
  Scratch<float> attended;   // [splits, rows, heads, head_size]
  Scratch<Softmax> softmaxes;
  Scratch<float> branch;          // [rows, width]: a result that awaits its norm.
  Scratch<float> normed, scores;  // A mixture's inputs, and its router's outputs.
  Scratch<Assignment> choices, assignments;
  Scratch<Share> shares;
  int64_t share_count;
  Scratch<float> expanded;  // [assignments, inner width], for a `down` that takes its inputs in another order.
  Scratch<float> own_rows;  // [members, 2, row_room]
  int64_t row_room;
};

struct Pass {
  const Kernels& kernels;
  const Decoder& decoder;
  const Step& step;
  Workspace& space;
  Member& member;
  int64_t first, rows;  // Of the step's batch * tokens.

  const DecoderKernels& ops() const { return *kernels.decoder; }
  float* hidden(int64_t row) const { return step.hidden + (first + row) * decoder.width; }
  float* own_row() const { return space.own_rows.data() + 2 * member.index * space.row_room; }

  // Copies a row's inputs into the order of the layer's columns.
  static void gather(const Linear& linear, const float* __restrict from, float* __restrict to) {
    if (!linear.order) return void(std::copy_n(from, linear.weight.inputs, to));
    for (int64_t column = 0; column < linear.weight.inputs; ++column) to[column] = from[linear.order[column]];
  }

  // Stages the rows that fill(row, values) writes, for `linear`.
  template <class Fill>
  Activations stage_for(const Linear& linear, const Fill& fill) const {
    for (int64_t column = 0; linear.order && column < linear.weight.inputs; column += 64 / sizeof(int32_t)) {
      __builtin_prefetch(linear.order + column);
    }
    prefetch_start(linear.weight, member);
    return stage_rows(kernels, member, space.outer.view(linear.weight, decoder.rounded, rows), linear.weight.inputs,
                      own_row(), [&](const Activations&, int64_t row, float* values) {
                        if (!linear.order) return fill(row, values);
                        fill(row, values + space.row_room);
                        gather(linear, values + space.row_room, values);
                      });
  }

  Activations stage_normed(const Norm& norm, const Linear& linear) const {
    return stage_for(linear,
                     [&](int64_t row, float* values) { ops().normalize(norm, hidden(row), decoder.width, values); });
  }

  // Adds a branch to the hidden states, through `norm` if there is one.
  // produce(panel, add) calls add(row, sums, weight) with each of its contributions to that panel.
  template <class Produce>
  void add_branch(const Norm& norm, float scale, const Produce& produce) const {
    const int64_t width = decoder.width;
    const bool direct = !norm.weight.data;
    float* const target = direct ? hidden(0) : space.branch.data();
    member.share(ceil_div(width, kPanel), [&](int64_t panel) {
      const int64_t lanes = std::min<int64_t>(kPanel, width - panel * kPanel);
      for (int64_t row = 0; !direct && row < rows; ++row)
        std::fill_n(target + row * width + panel * kPanel, lanes, 0.f);
      produce(panel, [&](int64_t row, const float* sums, float weight) {
        add_scaled(target + row * width + panel * kPanel, sums, direct ? weight * scale : weight, lanes);
      });
    });
    if (direct) return;
    member.share(rows, [&](int64_t row) {
      ops().normalize(norm, target + row * width, width, own_row());
      add_scaled(hidden(row), own_row(), scale, width);
    });
  }

  static void add_scaled(float* __restrict to, const float* __restrict from, float scale, int64_t count) {
    for (int64_t index = 0; index < count; ++index) to[index] += scale * from[index];
  }
};

void reserve_attention(const Decoder& decoder, const Layer& layer, int64_t rows, int threads, Workspace& space);
void reserve_mlp(const Decoder& decoder, const Layer& layer, int64_t rows, int threads, Workspace& space);

// All rows of `pass` enter the cache, but only those of `wanted`, a part of it, go on.
void run_attention(const Pass& pass, const Pass& wanted, int64_t layer_index);
void run_mlp(const Pass& pass, const Layer& layer);

}  // namespace inc
