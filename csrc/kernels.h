// What each instruction set provides. Kernels know nothing of threads.
#pragma once

#include "sparse.h"

namespace inc {

struct DecoderKernels;

enum Activation : int64_t { kIdentity = -1, kSilu = 0, kGeluTanh = 1, kGelu = 2, kRelu = 3, kQuickGelu = 4 };

// Where the results of a product go.
struct Output {
  float* data;
  int64_t stride;
  Activation activation = kIdentity;
  bool adds = false;  // To what is there.

  Output at(int64_t row, int64_t column) const { return {data + row * stride + column, stride, activation, adds}; }
};

struct Kernels {
  void (*widen)(const void* from, FloatType type, int64_t count, float* to);
  void (*narrow)(const float* from, int64_t count, FloatType type, void* to);
  // Rounds `count` values, whole blocks, into one row of `x` from input `first` on.
  void (*round)(const float* values, const Activations& x, int64_t row, int64_t first, int64_t count);
  // Both overwrite sums [x.rows, kPanel] with the product of `x` and one panel.
  void (*multiply_rounded)(const Weight& weight, int64_t panel, const Activations& x, float* sums);
  void (*multiply_floats)(const Weight& weight, int64_t panel, const Activations& x, float* sums);
  // Moves the first `lanes` columns of sums [rows, kPanel] to `output`, and may change `sums`.
  void (*emit)(float* sums, int64_t rows, int64_t lanes, const Output& output);
  Int8Kernels int8;
  SparseKernels sparse;
  const DecoderKernels* decoder;  // Null for the scalar reference: there, the model's own code is the reference.
};

extern const Kernels kScalar, kAvx2, kAvxVnni, kAvx512Vnni, kNeon;

const Kernels& active_kernels();

// Below this, a block's values round to zero: 127 over them would overflow.
constexpr float kSmallestPeak = 1e-30f;

}  // namespace inc
