// What a whole forward pass needs of an instruction set, beyond products.
//
// The cache holds float16. One head's values are [token, dimension]. Its keys lie in pages of 32 tokens, each
// [dimension, token], so that scores come out with one token a lane and no sum crosses lanes.
#pragma once

#include "../kernels.h"

namespace inc {

constexpr int kPage = 32;
constexpr int kMaxHeadSize = 256;
constexpr int kMaxQueries = 48;

// Mirrored by runtime/structs.py. Without a weight there is no norm.
struct Norm {
  Vector weight, bias;
  int64_t centered;  // A layer norm, rather than a root-mean-square norm.
  float epsilon;
  float offset;  // Added to the weight.
};

struct HeadCache {
  uint16_t *keys, *values;
  int64_t size;
};

// The running state of a softmax: the largest score so far, and the sum of exp(score - peak).
struct Softmax {
  float peak, total;
};

struct Queries {
  int64_t count;
  const float* vectors;        // [count, size], already scaled
  const int64_t *first, *end;  // The tokens that each sees. Neither goes down from one query to the next.
  const uint8_t* mask;         // Zero for each token that is padding. May be null.
  float softcap;               // Zero for none.
};

// One head of one sequence of an encoder. Its tokens lie `stride` apart.
struct Head {
  const float *queries, *keys, *values;
  int64_t stride, query_count, key_count, size;
  float scale;
};

// The floats that `attend_all` needs for its own use.
inline int64_t attention_room(int64_t tokens, int64_t size) { return (tokens + kPage) * (2 * size + kTileRows); }

struct DecoderKernels {
  // `count` is a multiple of 16 in the next four. `to` may be `from`.
  void (*normalize)(const Norm& norm, const float* from, int64_t count, float* to);
  // gate = activation(gate) * up, or without `up` where it is null.
  void (*activate)(Activation activation, float* gate, const float* up, int64_t count);
  // Turns the pairs (i, i + size / 2). `table` is `size` cosines, then `size` sines.
  void (*rotate)(float* head, const float* table, int64_t size);
  float (*dot)(const Vector& matrix, int64_t first, const float* values, int64_t count);
  void (*remember)(const HeadCache& cache, int64_t token, const float* key, const float* value);
  // Overwrites sums [count, size] and softmaxes [count]. The attention is the first over the total of the second.
  void (*attend)(const HeadCache& cache, const Queries& queries, float* sums, Softmax* softmaxes);
  void (*attend_all)(const Head& head, float* out, int64_t out_stride, float* room);
};

}  // namespace inc
