// A run of encoder blocks, and one call of it. Mirrored by runtime/structs.py.
//
//   norms first:  hidden += attention (attention_norm (hidden));          hidden += mlp (mlp_norm (hidden))
//   norms after:  hidden = attention_norm (hidden + attention (hidden));  hidden = mlp_norm (hidden + mlp (hidden))
#pragma once

#include "../projection.h"
#include "decoder_kernels.h"

namespace inc {

struct EncoderLayer {
  Norm attention_norm, mlp_norm;
  Projection projections[3];  // Side by side, their outputs are the queries, keys and values. Unused ones have none.
  Projection out, up, down;
  int64_t rounds_alike;  // All of `projections` can read one copy of the rounded rows.
  int64_t norms_first, heads, head_size;
  Activation activation;
  float attention_scale;
};

struct Encoding {
  const EncoderLayer* layers;
  int64_t layer_count, batch, tokens, width;
  int64_t first_only;   // Only the first token of each sequence has its result wanted.
  const float* input;   // [batch, tokens, width]
  const uint8_t* mask;  // [batch, tokens], zero for padding; or null.
  float* output;        // [batch, tokens or 1, width]
};

}  // namespace inc
