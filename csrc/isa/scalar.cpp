// The reference: one value at a time, on any CPU. Every other instruction set is tested against it.
#include "../kernels.h"

namespace inc {
namespace {

void widen(const void* from, FloatType type, int64_t count, float* to) {
  for (int64_t index = 0; index < count; ++index) to[index] = read_float(from, type, index);
}

void narrow(const float* from, int64_t count, FloatType type, void* to) {
  for (int64_t index = 0; index < count; ++index) write_float(to, type, index, from[index]);
}

void round(const float* values, const Activations& x, int64_t index, int64_t first, int64_t count) {
  const RoundedRow row = x.row(index);
  for (const int64_t end = first + count; first < end; first += x.block, values += x.block) {
    float peak = 0;
    for (int64_t input = 0; input < x.block; ++input) {
      const float magnitude = std::fabs(values[input]);
      if (magnitude > peak || std::isnan(magnitude)) peak = magnitude;
    }
    const bool usable = peak >= kSmallestPeak && std::isfinite(peak);
    int sum = 0;
    for (int64_t input = 0; input < x.block; ++input) {
      row.code(first + input) = usable ? static_cast<int8_t>(std::nearbyint(values[input] * (127 / peak))) : 0;
      sum += row.code(first + input);
    }
    row.block(first / x.block) = {peak / 127, static_cast<float>(sum), {}};
  }
}

// `block_product(row, first, steps)` multiplies the block that starts at input `first` by the unscaled weights.
template <class BlockProduct>
void multiply(const Weight& weight, int64_t index, const Activations& x, float* sums, BlockProduct block_product) {
  const Panel panel(weight, index);
  std::fill_n(sums, x.rows * kPanel, 0.f);
  for (int64_t first = 0; first < x.width; first += x.block) {
    const int64_t group = first / weight.group;
    for (int lane = 0; lane < kPanel; ++lane) {
      uint8_t codes[kMaxBlock];
      panel.read_codes(lane, first, x.block, codes);
      int steps[kMaxBlock];
      for (int input = 0; input < x.block; ++input) steps[input] = codes[input] - panel.zero(group, lane);
      const float scale = panel.scale(group, lane);
      for (int64_t row = 0; row < x.rows; ++row) sums[row * kPanel + lane] += scale * block_product(row, first, steps);
    }
  }
}

void multiply_rounded(const Weight& weight, int64_t panel, const Activations& x, float* sums) {
  multiply(weight, panel, x, sums, [&](int64_t index, int64_t first, const int* steps) {
    const RoundedRow row = x.row(index);
    int dot = 0;
    for (int input = 0; input < x.block; ++input) dot += steps[input] * row.code(first + input);
    return dot * row.block(first / x.block).scale;
  });
}

void multiply_floats(const Weight& weight, int64_t panel, const Activations& x, float* sums) {
  multiply(weight, panel, x, sums, [&](int64_t row, int64_t first, const int* steps) {
    float dot = 0;
    for (int input = 0; input < x.block; ++input) dot += steps[input] * x.floats[row * x.width + first + input];
    return dot;
  });
}

}  // namespace

const Kernels kScalar = {widen, narrow, round, multiply_rounded, multiply_floats, nullptr};

}  // namespace inc
