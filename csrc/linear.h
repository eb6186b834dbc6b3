// The two halves of a product with a packed weight: staging the rows, and multiplying them by a panel.
#pragma once

#include "kernels.h"
#include "scratch.h"
#include "team.h"

namespace inc {

// Rows multiplied at once. More would not spread the cost of unpacking further, and would leave the cache.
constexpr int kMaxRows = 44 * kTileRows;

// The rows of the next pass, so that all passes are about equal and hold whole tiles.
inline int64_t rows_in_pass(int64_t left) {
  return std::min(left, ceil_div(ceil_div(left, ceil_div(left, kMaxRows)), kTileRows) * kTileRows);
}

// Mirrored by runtime/structs.py.
struct Linear {
  Weight weight;
  Vector bias;
};

// Memory for activations, in the form that a weight takes them.
class Stage {
 public:
  void reserve(const Weight& weight, bool rounded, int64_t rows) {
    const int64_t values = rows * weight.padded_inputs();
    if (!rounded) return floats_.reserve(values);
    codes_.reserve(values);
    blocks_.reserve(values / weight.block());
  }

  Activations view(const Weight& weight, bool rounded, int64_t rows) const {
    return {rows,          weight.padded_inputs(), weight.block(), rounded ? nullptr : floats_.data(),
            codes_.data(), blocks_.data()};
  }

 private:
  Scratch<float> floats_;
  Scratch<int8_t> codes_;
  Scratch<Block> blocks_;
};

// Puts `count` values into a row of `x`, from input `first` on.
inline void stage_values(const Kernels& kernels, const float* values, const Activations& x, int64_t row, int64_t first,
                         int64_t count) {
  if (x.floats) {
    std::copy_n(values, count, x.floats + row * x.width + first);
  } else {
    kernels.round(values, x, row, first, count);
  }
}

// Stages all rows of `x`. fill(row, values) writes a row's `inputs` values; `values` has room for `x.width`.
template <class Fill>
void stage_rows(const Kernels& kernels, Member& member, const Activations& x, int64_t inputs, float* values,
                const Fill& fill) {
  member.share(ceil_div(x.rows, kTileRows), [&](int64_t tile) {
    for (int64_t row = tile * kTileRows; row < std::min(x.rows, (tile + 1) * kTileRows); ++row) {
      fill(row, values);
      std::fill(values + inputs, values + x.width, 0.f);
      stage_values(kernels, values, x, row, 0, x.width);
    }
  });
}

// sums [x.rows, kPanel] = x times one panel, plus the bias. Returns how many of the panel's outputs are real.
inline int64_t multiply(const Kernels& kernels, const Linear& linear, int64_t panel, const Activations& x,
                        float* sums) {
  (x.floats ? kernels.multiply_floats : kernels.multiply_rounded)(linear.weight, panel, x, sums);
  const int64_t lanes = std::min<int64_t>(kPanel, linear.weight.outputs - panel * kPanel);
  if (linear.bias.data) {
    float bias[kPanel] = {};
    kernels.widen(linear.bias.data + panel * kPanel * size_of(linear.bias.type), linear.bias.type, lanes, bias);
    for (float* row = sums; row < sums + x.rows * kPanel; row += kPanel) {
      for (int lane = 0; lane < kPanel; ++lane) row[lane] += bias[lane];
    }
  }
  return lanes;
}

// y [rows, outputs] = x [rows, inputs] times the weight, both of `type`. Every member of the team calls it, with a
// stage reserved for up to kMaxRows, and `values` of its own for one row.
void apply_linear(const Kernels& kernels, Member& member, const Linear& linear, bool rounded, const Stage& stage,
                  float* values, const void* x, void* y, int64_t rows, FloatType type);

}  // namespace inc
