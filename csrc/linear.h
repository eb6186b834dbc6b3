// The two halves of a product with a packed weight: staging the rows, and multiplying them by a panel.
#pragma once

#include "kernels.h"
#include "scratch.h"

namespace inc {

// Rows multiplied at once. More would not spread the cost of unpacking further, and would leave the cache.
constexpr int kMaxRows = 44 * kTileRows;

// The rows of the next pass, so that all passes are about equal and hold whole tiles.
inline int64_t rows_in_pass(int64_t left) {
  return std::min(left, ceil_div(ceil_div(left, ceil_div(left, kMaxRows)), kTileRows) * kTileRows);
}

// Memory for activations.
class Stage {
 public:
  // Room for up to `rows` rows in the form that `weight` takes.
  Activations reserve(const Weight& weight, bool rounded, int64_t rows) {
    const int64_t width = weight.padded_inputs(), block = weight.block();
    if (!rounded) return {rows, width, block, floats_.reserve(rows * width), nullptr, nullptr};
    return {rows, width, block, nullptr, codes_.reserve(rows * width), blocks_.reserve(rows * width / block)};
  }

 private:
  Scratch<float> floats_;
  Scratch<int8_t> codes_;
  Scratch<Block> blocks_;
};

// `values` holds `x.width` floats, zero past the weight's inputs.
inline void stage_row(const Kernels& kernels, const float* values, const Activations& x, int64_t row) {
  if (x.floats) {
    std::copy_n(values, x.width, x.floats + row * x.width);
  } else {
    kernels.round(values, x, row);
  }
}

// sums [x.rows, kPanel] = x times one panel, plus its part of `bias` [outputs], which may be null.
inline void multiply(const Kernels& kernels, const Weight& weight, const float* bias, int64_t panel,
                     const Activations& x, float* sums) {
  (x.floats ? kernels.multiply_floats : kernels.multiply_rounded)(weight, panel, x, sums);
  if (!bias) return;
  const int64_t lanes = std::min<int64_t>(kPanel, weight.outputs - panel * kPanel);
  for (int64_t row = 0; row < x.rows; ++row) {
    for (int64_t lane = 0; lane < lanes; ++lane) sums[row * kPanel + lane] += bias[panel * kPanel + lane];
  }
}

}  // namespace inc
