#include "projection.h"

namespace inc {

static void read_facts(const Kernels& kernels, const Projection& projection, int64_t index, int64_t lanes,
                       PanelFacts& facts) {
  const int64_t first = index * kPanel;
  std::copy_n(projection.totals + first, kPanel, facts.totals);
  std::fill_n(facts.biases, kPanel, 0.f);
  if (const Vector& bias = projection.linear.bias; bias.data) {
    kernels.widen(bias.data + first * size_of(bias.type), bias.type, lanes, facts.biases);
  }
  if (projection.is_sparse()) {
    std::copy_n(projection.sparse.scales + first, kPanel, facts.scales);
    return;
  }
  const Panel panel(projection.linear.weight, index);
  kernels.widen(panel.headers, panel.scale_type, kPanel, facts.scales);
  for (int lane = 0; panel.asymmetric && lane < kPanel; ++lane) facts.offsets[lane] = 128 - panel.zero(0, lane);
}

void project(const Kernels& kernels, Member& member, const Projection& projection, const Staged& x,
             const Output& output) {
  const Weight& weight = projection.linear.weight;
  const bool sparse = projection.is_sparse();
  const int64_t all_rows = sparse ? x.sparse.rows : x.whole.rows,
                tile_rows = sparse ? kernels.sparse.tile_rows : kInt8TileRows;
  alignas(64) float sums[kMaxRows * kPanel];
  member.share(weight.panels(), [&](int64_t index) {
    const int64_t first = index * kPanel, lanes = std::min<int64_t>(kPanel, weight.outputs - first);
    if (!projection.is_int8()) {
      multiply(kernels, projection.linear, index, x.blocks, sums);
      return kernels.emit(sums, x.blocks.rows, lanes, output.at(0, first));
    }
    PanelFacts facts;
    read_facts(kernels, projection, index, lanes, facts);
    for (int64_t tile = 0, row = 0; row < all_rows; ++tile, row += tile_rows) {
      const int64_t rows = std::min(tile_rows, all_rows - row);
      for (int64_t next = row; next < row + rows; ++next) {
        for (int lane = 0; lane < kPanel; lane += 16) __builtin_prefetch(output.at(next, first + lane).data, 1, 2);
      }
      sparse ? kernels.sparse.multiply(projection.sparse, index, facts, x.sparse, tile, sums)
             : kernels.int8.multiply(Panel(weight, index), facts, x.whole, tile, sums);
      kernels.emit(sums, rows, lanes, output.at(row, first));
    }
  });
}

// y [rows, outputs] from x [rows, inputs], for kToken and kStatic.
INC_EXPORT int inc_project(const Projection* projection, const float* x, float* y, int64_t rows, int threads) {
  return guarded([&] {
    project_rows(*projection, rows, y, threads, [&](int64_t row, float*) { return x + row * projection->inputs(); });
  });
}

}  // namespace inc
