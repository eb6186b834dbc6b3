// y = x W^T + bias, on all threads.
#include "linear.h"

#include "team.h"

namespace inc {
namespace {

// Below this many multiplications, waking a second thread costs more than it gives.
constexpr int64_t kSmallestThreadedWork = 1 << 17;

void linear(const Weight& weight, const float* bias, const uint8_t* x, uint8_t* y, int64_t rows, FloatType type,
            bool rounded, int threads) {
  const Kernels& kernels = active_kernels();
  if (rows * weight.inputs * weight.outputs < kSmallestThreadedWork) threads = 1;
  thread_local Stage stage;
  thread_local Scratch<float> row_scratch;
  const Activations room = stage.reserve(weight, rounded, std::min<int64_t>(rows, kMaxRows));
  float* const widened = row_scratch.reserve(threads * room.width);
  const int64_t size = size_of(type);

  const auto stage_tile = [&](const Activations& staged, int64_t first, int64_t tile, float* values) {
    std::fill(values + weight.inputs, values + staged.width, 0.f);
    for (int64_t row = tile * kTileRows; row < std::min(staged.rows, (tile + 1) * kTileRows); ++row) {
      kernels.widen(x + (first + row) * weight.inputs * size, type, weight.inputs, values);
      stage_row(kernels, values, staged, row);
    }
  };
  // One tile is staged sooner than the threads could meet over it.
  const bool one_tile = rows <= kTileRows;
  if (one_tile) stage_tile(room, 0, 0, widened);

  run_team(threads, [&](Member& member) {
    alignas(64) float sums[kMaxRows * kPanel];
    Activations staged = room;
    for (int64_t first = 0; first < rows; first += staged.rows) {
      staged.rows = rows_in_pass(rows - first);
      if (!one_tile) {
        member.share(ceil_div(staged.rows, kTileRows),
                     [&](int64_t tile) { stage_tile(staged, first, tile, widened + member.index * room.width); });
      }
      member.share(weight.panels(), [&](int64_t panel) {
        multiply(kernels, weight, bias, panel, staged, sums);
        const int64_t lanes = std::min<int64_t>(kPanel, weight.outputs - panel * kPanel);
        for (int64_t row = 0; row < staged.rows; ++row) {
          kernels.narrow(sums + row * kPanel, lanes, type,
                         y + ((first + row) * weight.outputs + panel * kPanel) * size);
        }
      });
    }
  });
}

}  // namespace

// x [rows, inputs] and y [rows, outputs] are of `type`. With `rounded`, x is rounded to int8 first.
INC_EXPORT int inc_linear(const Weight* weight, const float* bias, const uint8_t* x, uint8_t* y, int64_t rows, int type,
                          int rounded, int threads) {
  return guarded([&] { linear(*weight, bias, x, y, rows, static_cast<FloatType>(type), rounded, threads); });
}

}  // namespace inc
