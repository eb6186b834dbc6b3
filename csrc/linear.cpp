// y = x W^T + bias, on all threads.
#include "linear.h"

namespace inc {

// Below this many multiplications, waking a second thread costs more than it gives.
constexpr int64_t kSmallestThreadedWork = 1 << 17;

void apply_linear(const Kernels& kernels, Member& member, const Linear& linear, bool rounded, const Stage& stage,
                  float* values, const void* x, void* y, int64_t rows, FloatType type) {
  alignas(64) float sums[kMaxRows * kPanel];
  const Weight& weight = linear.weight;
  const int64_t size = size_of(type);
  for (int64_t first = 0; first < rows;) {
    const Activations staged = stage.view(weight, rounded, rows_in_pass(rows - first));
    stage_rows(kernels, member, staged, weight.inputs, values, [&](int64_t row, float* to) {
      kernels.widen(static_cast<const uint8_t*>(x) + (first + row) * weight.inputs * size, type, weight.inputs, to);
    });
    member.share(weight.panels(), [&](int64_t panel) {
      const int64_t lanes = multiply(kernels, linear, panel, staged, sums);
      for (int64_t row = 0; row < staged.rows; ++row) {
        uint8_t* to = static_cast<uint8_t*>(y) + ((first + row) * weight.outputs + panel * kPanel) * size;
        kernels.narrow(sums + row * kPanel, lanes, type, to);
      }
    });
    first += staged.rows;
  }
}

// `bias` is float32 or null. With `rounded`, x is rounded to int8 first.
INC_EXPORT int inc_linear(const Weight* weight, const uint8_t* bias, const void* x, void* y, int64_t rows, int type,
                          int rounded, int threads) {
  return guarded([&] {
    if (rows * weight->inputs * weight->outputs < kSmallestThreadedWork) threads = 1;
    thread_local Stage own_stage;
    thread_local Scratch<float> own_rows;
    own_stage.reserve(*weight, rounded, std::min<int64_t>(rows, kMaxRows));
    own_rows.reserve(threads * weight->padded_inputs());
    // Inside the team, those two names would mean each thread's own.
    const Stage& stage = own_stage;
    float* const values = own_rows.data();
    const Kernels& kernels = active_kernels();
    run_team(threads, [&](Member& member) {
      apply_linear(kernels, member, {*weight, {bias, kFloat32}}, rounded, stage,
                   values + member.index * weight->padded_inputs(), x, y, rows, static_cast<FloatType>(type));
    });
  });
}

}  // namespace inc
