// Every vector kernel, and their table.
#include "conversion.h"
#include "rounded_product.h"
#include "float_product.h"

constexpr Kernels kTable = {widen, narrow, round, multiply_rounded, multiply_floats};
