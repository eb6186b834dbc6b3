// Activations, and what follows a product.

INC_INLINE Floats greater(Floats a, Floats b) { return a > b ? a : b; }
INC_INLINE Floats lesser(Floats a, Floats b) { return a < b ? a : b; }

INC_INLINE Ints lane_numbers() {
  Ints lanes;
  INC_UNROLL for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane;
  return lanes;
}

// Folds the lanes into one, halving their number each time.
template <class Vector, class Combine>
INC_INLINE auto fold(Vector vector, const Combine& combine) {
  using Lane = std::decay_t<decltype(vector[0])>;
  if constexpr (sizeof(Vector) == 2 * sizeof(Lane)) {
    return combine(vector[0], vector[1]);
  } else {
    typedef Lane Half __attribute__((vector_size(sizeof(Vector) / 2)));
    Half halves[2];
    store(halves, vector);
    return fold(combine(halves[0], halves[1]), combine);
  }
}

INC_INLINE float sum_of(Floats vector) {
  return fold(vector, [](auto a, auto b) { return a + b; });
}

INC_INLINE float greatest_of(Floats vector) {
  return fold(vector, [](auto a, auto b) { return a > b ? a : b; });
}

INC_INLINE float least_of(Floats vector) { return -greatest_of(-vector); }

// Within 3e-7 of the truth, relatively. Arguments are held to +-80, so no result is infinite or subnormal.
INC_INLINE Floats exponential(Floats x) {
  x = lesser(splat(80), greater(splat(-80), x));
  const Floats shifted = x * 1.44269504f + 0x1.8p23f;  // Its last bits are now the nearest power of two.
  const Floats power = shifted - 0x1.8p23f;
  const Floats r = x - power * 0.693359375f + power * 2.12194440e-4f;
  const Floats series =
      1 + r * (1 + r * (1.f / 2 + r * (1.f / 6 + r * (1.f / 24 + r * (1.f / 120 + r * (1.f / 720))))));
  return series * (Floats)(((Ints)shifted + 127) << 23);
}

INC_INLINE Floats exponential_less_one(Floats x) {
  const Floats series = x * (1 + x * (1.f / 2 + x * (1.f / 6 + x * (1.f / 24 + x * (1.f / 120 + x * (1.f / 720))))));
  return x * x < 0.0625f ? series : exponential(x) - 1;
}

INC_INLINE Floats sigmoid(Floats x) { return 1 / (1 + exponential(-x)); }

// x times the normal distribution's cumulative function, whose tail is formula 7.1.28 of Abramowitz and Stegun.
INC_INLINE Floats gelu(Floats x) {
  const Floats t = lesser((Floats)((Ints)x & 0x7fffffff), splat(10));
  Floats power =
      1 + t * (0.049867347f + t * (0.0211410061f +
                                   t * (0.0032776263f + t * (0.0000380036f + t * (0.0000488906f + t * 0.000005383f)))));
  INC_UNROLL for (int squarings = 0; squarings < 4; ++squarings) power *= power;
  return greater(Floats{}, x) - t / (power + power);
}

// Calls apply(the activation as a function of a vector).
template <class Apply>
INC_INLINE void with_activation(Activation activation, const Apply& apply) {
  if (activation == kIdentity) apply([](Floats x) { return x; });
  if (activation == kSilu) apply([](Floats x) { return x / (1 + exponential(-x)); });
  if (activation == kGeluTanh) apply([](Floats x) { return x * sigmoid(1.59576912f * x * (1 + 0.044715f * x * x)); });
  if (activation == kGelu) apply([](Floats x) { return gelu(x); });
  if (activation == kQuickGelu) apply([](Floats x) { return x * sigmoid(1.702f * x); });
  if (activation == kRelu) apply([](Floats x) { return greater(Floats{}, x); });
}

void activate(Activation activation, float* gate, const float* up, int64_t count) {
  with_activation(activation, [&](const auto& function) {
    for (int64_t index = 0; index < count; index += kLanes) {
      const Floats y = function(load(gate + index));
      store(gate + index, up ? y * load(up + index) : y);
    }
  });
}

void spread(const float* sums, int64_t rows, int64_t lanes, float* const* to, float* const* add, int64_t column) {
  for (int64_t row = 0; row < rows; ++row, sums += kPanel) {
    float* const out = to[row] + column;
    const float* const other = add ? add[row] + column : nullptr;
    if (lanes == kPanel) {
      INC_UNROLL for (int lane = 0; lane < kPanel; lane += kLanes) {
        store(out + lane, other ? load(other + lane) + load(sums + lane) : load(sums + lane));
      }
    } else {
      for (int lane = 0; lane < lanes; ++lane) out[lane] = other ? other[lane] + sums[lane] : sums[lane];
    }
  }
}
