// Every vector kernel, and their table.
#include "conversion.h"
#include "rounded_product.h"
#include "float_product.h"
#include "elementwise.h"
#include "attention.h"

constexpr DecoderKernels kDecoderTable = {normalize, activate, rotate, dot, remember, attend};
constexpr Kernels kTable = {widen, narrow, round, multiply_rounded, multiply_floats, &kDecoderTable};
