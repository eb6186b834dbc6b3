// Norms, activations and rotary positions.

INC_INLINE Floats greater(Floats a, Floats b) { return a > b ? a : b; }
INC_INLINE Floats lesser(Floats a, Floats b) { return a < b ? a : b; }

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

void activate(Activation activation, float* gate, const float* up, int64_t count) {
  const auto apply = [&](const auto& function) {
    for (int64_t index = 0; index < count; index += kLanes) {
      const Floats y = function(load(gate + index));
      store(gate + index, up ? y * load(up + index) : y);
    }
  };
  if (activation == kSilu) apply([](Floats x) { return x / (1 + exponential(-x)); });
  if (activation == kGeluTanh) apply([](Floats x) { return x * sigmoid(1.59576912f * x * (1 + 0.044715f * x * x)); });
  if (activation == kGelu) apply([](Floats x) { return gelu(x); });
  if (activation == kQuickGelu) apply([](Floats x) { return x * sigmoid(1.702f * x); });
  if (activation == kRelu) apply([](Floats x) { return greater(Floats{}, x); });
}

void emit(float* sums, int64_t rows, int64_t lanes, const Output& given) {
  const Output output = given;
  activate(output.activation, sums, nullptr, rows * kPanel);
  for (float* to = output.data; rows--; to += output.stride, sums += kPanel) {
    if (lanes == kPanel) {
      INC_UNROLL for (int lane = 0; lane < kPanel; lane += kLanes) {
        store(to + lane, output.adds ? load(to + lane) + load(sums + lane) : load(sums + lane));
      }
    } else {
      for (int lane = 0; lane < lanes; ++lane) to[lane] = output.adds ? to[lane] + sums[lane] : sums[lane];
    }
  }
}

// The sum of term(index) over a multiple of 16 values, in two chains so that additions overlap.
template <class Term>
INC_INLINE float sum_over(int64_t count, const Term& term) {
  Floats even = {}, odd = {};
  int64_t index = 0;
  for (; index + 2 * kLanes <= count; index += 2 * kLanes) even += term(index), odd += term(index + kLanes);
  if (index < count) even += term(index);
  return sum_of(even + odd);
}

void normalize(const Norm& given, const float* from, int64_t count, float* to) {
  const Norm norm = given;
  const float mean = norm.centered ? sum_over(count, [&](int64_t index) { return load(from + index); }) / count : 0;
  const float squares = sum_over(count, [&](int64_t index) {
    const Floats x = load(from + index) - mean;
    return x * x;
  });
  const float scale = 1 / __builtin_sqrtf(squares / count + norm.epsilon);
  for (int64_t index = 0; index < count; index += kLanes) {
    const Floats weight = load_as(norm.weight.type, norm.weight.data, index) + norm.offset;
    const Floats y = (load(from + index) - mean) * scale * weight;
    store(to + index, norm.bias.data ? y + load_as(norm.bias.type, norm.bias.data, index) : y);
  }
}

void rotate(float* __restrict head, const float* __restrict table, int64_t size) {
  const int64_t half = size / 2;
  for (int64_t low = 0; low < half; ++low) {
    const int64_t high = low + half;
    const float a = head[low], b = head[high];
    head[low] = a * table[low] - b * table[size + low];
    head[high] = b * table[high] + a * table[size + high];
  }
}

float dot(const Vector& matrix, int64_t first, const float* values, int64_t count) {
  return sum_over(
      count, [&](int64_t index) { return load_as(matrix.type, matrix.data, first + index) * load(values + index); });
}
