#pragma once

#include "layout.h"

namespace inc {

// Writes the `weight.inputs` float values of one output.
void dequantize_row(const Weight& weight, int64_t output, float* values);

}  // namespace inc
