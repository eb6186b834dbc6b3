// A decoder described by its features, and one call of it. Mirrored by runtime/structs.py.
//
//   hidden += residual_scale * [attention_out_norm] (attention (attention_norm (hidden)))
//   hidden += residual_scale * [mlp_out_norm] (mlp (mlp_norm (hidden)))
#pragma once

#include "../linear.h"
#include "decoder_kernels.h"

namespace inc {

// down (activation (gate x) * up x). Without a weight in `up`, there is no such factor.
struct Mlp {
  Linear gate, up, down;
  int64_t up_panel;  // Where `up` starts, if it shares a weight with `gate`.
};

struct Layer {
  Norm attention_norm, query_norm, key_norm, attention_out_norm, mlp_norm, mlp_out_norm;
  Linear projections[3];  // Side by side, their outputs are the queries, keys and values. Unused ones have none.
  Linear out;
  const Mlp* mlps;  // One, or one for each expert.
  Vector router;    // [experts, width]
  int64_t experts, chosen_experts, renormalize;
  int64_t heads, key_heads, head_size;
  int64_t window;  // Zero for all earlier tokens.
  int64_t rotary;  // Which table of the step; negative for none.
  Activation activation;
  float attention_scale, softcap, residual_scale;
};

struct Decoder {
  const Layer* layers;
  int64_t width, rounded;
  Norm final_norm;
  Linear head;
  Rounding head_rounding;
};

struct Rotary {
  const float* table;  // [batch * tokens, 2, size]
  int64_t size;
};

struct LayerCache {
  uint16_t *keys, *values;  // [batch, key_heads, capacity * head_size]
  int64_t capacity;
};

struct Step {
  int64_t batch, tokens, past, mask_width;
  int64_t kept;  // How many tokens at the end of each sequence have their results wanted.
  int64_t first_layer, end_layer;
  float* hidden;        // [batch * tokens, width]: the embeddings, changed in place.
  const uint8_t* mask;  // [batch, mask_width], or null.
  const Rotary* rotaries;
  const LayerCache* caches;
  float* normed;  // [batch * kept, width]
  float* logits;  // [batch * kept, vocabulary], or null.
};

}  // namespace inc
