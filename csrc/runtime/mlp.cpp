// The MLP half of a layer. A plain MLP is a mixture with one expert, which takes every row.
#include "pass.h"

namespace inc {
namespace {

// Softmax over a row's scores, then the largest few.
void choose_experts(const Layer& layer, int32_t row, float* scores, Assignment* chosen) {
  float* const end = scores + layer.experts;
  const float peak = *std::max_element(scores, end);
  float total = 0, chosen_total = 0;
  for (float* score = scores; score < end; ++score) total += * score = std::exp(*score - peak);
  for (int64_t index = 0; index < layer.chosen_experts; ++index) {
    float* const best = std::max_element(scores, end);
    chosen[index] = {row, static_cast<int32_t>(best - scores), *best};
    chosen_total += *best;
    // A row of NaN finds the same place each time, so taken ones must lose to NaN too.
    for (float* score = scores; score < end; ++score) *score = score == best ? -2 : *score == *score ? *score : -1;
  }
  for (int64_t index = 0; index < layer.chosen_experts; ++index)
    chosen[index].weight /= layer.renormalize ? chosen_total : total;
}

// Stages each share's rows for one layer of its MLP. source(place) gives the row at a place among all assignments.
template <class Source>
void stage_shares(const Pass& pass, const Share* shares, int64_t share_count, Linear Mlp::* layer, const Activations& x,
                  const Source& source) {
  const int64_t tiles = ceil_div(pass.rows, kTileRows);
  pass.member.share(share_count * tiles, [&](int64_t item) {
    const Share& share = shares[item / tiles];
    const Linear& linear = share.mlp->*layer;
    const int64_t first = item % tiles * kTileRows;
    float* const values = pass.own_row();
    std::fill(values + linear.weight.inputs, values + x.width, 0.f);
    for (int64_t row = first; row < std::min(share.count, first + kTileRows); ++row) {
      Pass::gather(linear, source(share.first + row), values);
      stage_values(pass.kernels, values, x.part(share.first, share.count), row, 0, x.width);
    }
  });
}

bool reorders_inner(const Layer& layer) {
  return std::any_of(layer.mlps, layer.mlps + layer.experts, [](const Mlp& mlp) { return mlp.down.order; });
}

// Fills the workspace's shares and assignments, and stages each expert's rows.
Activations route(const Pass& pass, const Layer& layer) {
  Workspace& space = pass.space;
  const int64_t width = pass.decoder.width, count = pass.rows * layer.chosen_experts;
  float *const normed = space.normed.data(), *const scores = space.scores.data();
  Assignment *const choices = space.choices.data(), *const assignments = space.assignments.data();
  pass.member.share(pass.rows, [&](int64_t row) {
    pass.ops().normalize(layer.mlp_norm, pass.hidden(row), width, normed + row * width);
  });
  pass.member.share(layer.experts, [&](int64_t expert) {
    for (int64_t row = 0; row < pass.rows; ++row) {
      scores[row * layer.experts + expert] = pass.ops().dot(layer.router, expert * width, normed + row * width, width);
    }
  });
  pass.member.share(pass.rows, [&](int64_t row) {
    choose_experts(layer, row, scores + row * layer.experts, choices + row * layer.chosen_experts);
  });
  pass.member.share(1, [&](int64_t) {
    std::copy_n(choices, count, assignments);
    std::sort(assignments, assignments + count,
              [](auto& a, auto& b) { return a.expert != b.expert ? a.expert < b.expert : a.row < b.row; });
    space.share_count = 0;
    for (int64_t first = 0, end = 0; first < count; first = end) {
      while (end < count && assignments[end].expert == assignments[first].expert) ++end;
      space.shares.data()[space.share_count++] = {layer.mlps + assignments[first].expert, first, end - first};
    }
  });
  const Activations x = space.outer.view(layer.mlps->gate.weight, pass.decoder.rounded, count);
  stage_shares(pass, space.shares.data(), space.share_count, &Mlp::gate, x,
               [&](int64_t place) { return normed + assignments[place].row * width; });
  return x;
}

// Gate, up and activation for one block of the inner width, which goes straight into `inner`.
void expand(const Pass& pass, const Layer& layer, const Mlp& mlp, int64_t first, int64_t count, const Activations& x,
            const Activations& inner) {
  constexpr int kPanels = kMaxBlock / kPanel;
  alignas(64) float gates[kPanels][kMaxRows * kPanel], ups[kMaxRows * kPanel], values[kMaxBlock];
  const int64_t panels = ceil_div(count, kPanel);
  for (int64_t part = 0; part < panels; ++part) multiply(pass.kernels, mlp.gate, first / kPanel + part, x, gates[part]);
  for (int64_t part = 0; part < panels; ++part) {
    if (mlp.up.weight.data) multiply(pass.kernels, mlp.up, mlp.up_panel + first / kPanel + part, x, ups);
    pass.ops().activate(layer.activation, gates[part], mlp.up.weight.data ? ups : nullptr, x.rows * kPanel);
  }
  for (int64_t row = 0; row < x.rows; ++row) {
    for (int64_t part = 0; part < panels; ++part) {
      pass.kernels.narrow(gates[part] + row * kPanel, kPanel, kFloat32, values + part * kPanel);
    }
    stage_values(pass.kernels, values, inner, row, first, count);
  }
}

}  // namespace

void reserve_mlp(const Decoder& decoder, const Layer& layer, int64_t rows, int threads, Workspace& space) {
  const int64_t count = rows * layer.chosen_experts;
  space.outer.reserve(layer.mlps->gate.weight, decoder.rounded, std::max(count, stage_room(rows, threads)));
  space.inner.reserve(layer.mlps->down.weight, decoder.rounded, count);
  if (const int64_t inner_width = layer.mlps->down.weight.padded_inputs(); reorders_inner(layer)) {
    space.expanded.reserve(count * inner_width);
    space.outer.reserve(layer.mlps->down.weight, decoder.rounded, stage_room(rows, threads));
    space.row_room = std::max(space.row_room, inner_width);
  }
  if (!layer.router.data) return;
  space.normed.reserve(rows * decoder.width);
  space.scores.reserve(rows * layer.experts);
  space.choices.reserve(count);
  space.assignments.reserve(count);
  space.shares.reserve(layer.experts);
}

void run_mlp(const Pass& pass, const Layer& layer) {
  const Workspace& space = pass.space;
  const bool mixture = layer.router.data;
  const Activations x = mixture ? route(pass, layer) : pass.stage_normed(layer.mlp_norm, layer.mlps->gate);
  const Share everything = {layer.mlps, 0, pass.rows};
  const Share* const shares = mixture ? space.shares.data() : &everything;
  const int64_t share_count = mixture ? space.share_count : 1;

  Activations inner = space.inner.view(layer.mlps->down.weight, pass.decoder.rounded, x.rows);
  // A block of `down` in another order needs values from all over the width, so those stay float until all are known.
  const bool reorders = reorders_inner(layer);
  const Activations expanded = reorders ? Activations{x.rows, inner.width, inner.block, space.expanded.data()} : inner;
  const int64_t blocks = ceil_div(inner.width, kMaxBlock);
  pass.member.share(share_count * blocks, [&](int64_t item) {
    const Share& share = shares[item / blocks];
    const int64_t first = item % blocks * kMaxBlock;
    expand(pass, layer, *share.mlp, first, std::min<int64_t>(kMaxBlock, inner.width - first),
           x.part(share.first, share.count), expanded.part(share.first, share.count));
  });
  const auto expanded_row = [&](int64_t place) { return expanded.floats + place * expanded.width; };
  if (const Linear& down = shares->mlp->down; reorders && !mixture) {  // A single row then needs no meeting.
    inner = pass.stage_for(
        down, [&](int64_t row, float* values) { std::copy_n(expanded_row(row), down.weight.inputs, values); });
  } else {
    prefetch_start(down.weight, pass.member);
    if (reorders) stage_shares(pass, shares, share_count, &Mlp::down, inner, expanded_row);
  }
  pass.add_branch(layer.mlp_out_norm, layer.residual_scale, [&](int64_t panel, const auto& add) {
    alignas(64) float sums[kMaxRows * kPanel];
    for (const Share* share = shares; share < shares + share_count; ++share) {
      multiply(pass.kernels, share->mlp->down, panel, inner.part(share->first, share->count), sums);
      for (int32_t row = 0; row < share->count; ++row) {
        const Assignment assignment = mixture ? space.assignments.data()[share->first + row] : Assignment{row, 0, 1};
        add(assignment.row, sums + row * kPanel, assignment.weight);
      }
    }
  });
}

}  // namespace inc
