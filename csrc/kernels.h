// What each instruction set provides. Kernels know nothing of threads.
#pragma once

#include "sparse.h"

namespace inc {

struct OpKernels;

enum Activation : int64_t { kIdentity = -1, kSilu = 0, kGeluTanh = 1, kGelu = 2, kRelu = 3, kQuickGelu = 4 };

struct Kernels {
  void (*widen)(const void* from, FloatType type, int64_t count, float* to);
  void (*narrow)(const float* from, int64_t count, FloatType type, void* to);
  // Rounds `count` values, whole blocks, into one row of `x` from input `first` on.
  void (*round)(const float* values, const Activations& x, int64_t row, int64_t first, int64_t count);
  // Both overwrite sums [x.rows, kPanel] with the product of `x` and one panel.
  void (*multiply_rounded)(const Weight& weight, int64_t panel, const Activations& x, float* sums);
  void (*multiply_floats)(const Weight& weight, int64_t panel, const Activations& x, float* sums);
  Int8Kernels int8;
  SparseKernels sparse;
  const OpKernels* ops;  // Null for the scalar reference: there, the model's own code is the reference.
};

extern const Kernels kScalar, kAvx2, kAvxVnni, kAvx512Vnni, kNeon;

const Kernels& active_kernels();

// Below this, a block's values round to zero: 127 over them would overflow.
constexpr float kSmallestPeak = 1e-30f;

}  // namespace inc
