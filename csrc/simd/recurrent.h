// Short convolutions, the gated delta rule and Mamba-2's scan. Each goes token by token, on a state that stays in the
// first-level cache. That takes fewer multiplications than the chunked forms, which pay off only on matrix units.

void convolve(const Tokens& tokens, const float* x, const Vector& weight, const Vector& bias, float* state,
              int64_t channels, int64_t taps) {
  with_constant<kMaxTaps>(taps, [&](auto size) {
    for (int64_t first = 0; first < channels; first += kLanes) {
      const int64_t count = std::min<int64_t>(kLanes, channels - first);
      float floats[kLanes * size] = {}, history[kLanes * size] = {}, biases[kLanes] = {};
      widen(weight.data + first * size * size_of(weight.type), weight.type, count * size, floats);
      if (bias.data) widen(bias.data + first * size_of(bias.type), bias.type, count, biases);
      std::copy_n(state + first * size, count * size, history);
      Floats weights[size], last[size];
      INC_UNROLL for (int tap = 0; tap < size; ++tap) {
        INC_UNROLL for (int lane = 0; lane < kLanes; ++lane) {
          weights[tap][lane] = floats[lane * size + tap], last[tap][lane] = history[lane * size + tap];
        }
      }
      for (int64_t token = 0; token < tokens.count; ++token) {
        Floats sum = load(biases);
        INC_UNROLL for (int tap = 0; tap < size; ++tap) {
          last[tap] = tap + 1 < size ? last[(tap + 1) % size] : load_part(x + token * tokens.stride + first, 1, count);
          sum += last[tap] * weights[tap];
        }
        store_part(tokens.out + token * tokens.stride + first, 1, count, sum);
      }
      for (int lane = 0; lane < count; ++lane) {
        INC_UNROLL for (int tap = 0; tap < size; ++tap) state[(first + lane) * size + tap] = last[tap][lane];
      }
    }
  });
}

// A state that only decays would end in subnormal numbers, which are slow.
INC_INLINE float flushed(float decay) { return decay < 1e-20f ? 0 : decay; }

// S = decay S + key (beta (value - decay S^T key))^T, and out = S^T query.
void delta_rule(const Tokens& tokens, const float* query, const float* key, const float* value, const float* decay,
                const float* beta, float* state, int64_t size, int64_t state_stride, int64_t columns) {
  constexpr int kMost = kRegisters == 32 ? 4 : 2;
  for (int64_t first = 0; first < columns; first += kMost * kLanes) {
    with_constant<kMost>((columns - first) / kLanes, [&](auto vectors) {
      Floats recalled[vectors] = {};
      for (int64_t index = 0; index < size; ++index) {
        INC_UNROLL for (int vector = 0; vector < vectors; ++vector) {
          recalled[vector] += load(state + index * state_stride + first + vector * kLanes) * key[index];
        }
      }
      for (int64_t token = 0, at = 0; token < tokens.count; ++token, at += tokens.stride) {
        // The sweep that writes this token also recalls for the next.
        const float *next_key = key + (token + 1 < tokens.count ? at + tokens.stride : at), fade = flushed(decay[at]);
        Floats change[vectors], out[vectors] = {};
        INC_UNROLL for (int vector = 0; vector < vectors; ++vector) {
          change[vector] = (load(value + at + first + vector * kLanes) - recalled[vector] * fade) * beta[at];
          recalled[vector] = Floats{};
        }
        for (int64_t index = 0; index < size; ++index) {
          const Floats written = splat(key[at + index]), asked = splat(query[at + index]),
                       next = splat(next_key[index]);
          INC_UNROLL for (int vector = 0; vector < vectors; ++vector) {
            float* const place = state + index * state_stride + first + vector * kLanes;
            const Floats held = load(place) * fade + change[vector] * written;
            store(place, held);
            out[vector] += held * asked, recalled[vector] += held * next;
          }
        }
        INC_UNROLL for (int vector = 0; vector < vectors; ++vector) {
          store(tokens.out + at + first + vector * kLanes, out[vector]);
        }
      }
    });
  }
}

// S = decay S + value key^T, and out = S query.
void scan(const Tokens& tokens, const float* query, const float* key, const float* value, const float* decay,
          float* state, int64_t size, int64_t channels) {
  constexpr int kMost = 4;
  for (int64_t token = 0, at = 0; token < tokens.count; ++token, at += tokens.stride) {
    const float fade = flushed(decay[at]);
    for (int64_t first = 0; first < channels; first += kMost) {
      with_constant<kMost>(channels - first, [&](auto count) {
        Floats out[count] = {}, given[count];
        INC_UNROLL for (int row = 0; row < count; ++row) given[row] = splat(value[at + first + row]);
        for (int64_t index = 0; index < size; index += kLanes) {
          const Floats written = load(key + at + index), asked = load(query + at + index);
          INC_UNROLL for (int row = 0; row < count; ++row) {
            float* const place = state + (first + row) * size + index;
            const Floats held = load(place) * fade + given[row] * written;
            store(place, held);
            out[row] += held * asked;
          }
        }
        INC_UNROLL for (int row = 0; row < count; ++row) tokens.out[at + first + row] = sum_of(out[row]);
      });
    }
  }
}
