// Elementwise functions of strided rows, and sums over them.

// The first `count` lanes, which lie `step` apart. The others repeat the first, so that they raise no trouble.
INC_INLINE Floats load_part(const float* from, int64_t step, int64_t count) {
  if (step == 1 && count >= kLanes) return load(from);
  Floats values = splat(*from);
  for (int lane = 1; step && lane < std::min<int64_t>(count, kLanes); ++lane) values[lane] = from[lane * step];
  return values;
}

INC_INLINE void store_part(float* to, int64_t step, int64_t count, Floats values) {
  if (step == 1 && count >= kLanes) return store(to, values);
  for (int lane = 0; lane < std::min<int64_t>(count, kLanes); ++lane) to[lane * step] = values[lane];
}

template <int kInputs, class Body>
__attribute__((noinline)) void map_with(const Strided to, const Strided* inputs, int64_t groups, int64_t size,
                                        const Body& body) {
  const Strided a = inputs[0], b = inputs[kInputs > 1], c = inputs[kInputs > 2 ? 2 : 0];
  for (int64_t group = 0; group < groups; ++group) {
    for (int64_t index = 0; index < size; index += kLanes) {
      const auto part = [&](const Strided& from) {
        return load_part(from.data + group * from.group_step + index * from.step, from.step, size - index);
      };
      Floats result;
      if constexpr (kInputs == 1) result = body(part(a));
      if constexpr (kInputs == 2) result = body(part(a), part(b));
      if constexpr (kInputs == 3) result = body(part(a), part(b), part(c));
      store_part(to.data + group * to.group_step + index * to.step, to.step, size - index, result);
    }
  }
}

// The rare functions, which run on a few values a row.
float rare_function(Function function, float a, float b) {
  if (function == kLog) return __builtin_logf(a);
  if (function == kLog1p) return __builtin_log1pf(a);
  if (function == kSoftplus) return a > 20 ? a : __builtin_log1pf(__builtin_expf(a));
  if (function == kSqrt) return __builtin_sqrtf(a);
  if (function == kFloor) return __builtin_floorf(a);
  if (function == kPower) return __builtin_powf(a, b);
  if (function == kErf) return __builtin_erff(a);
  if (function == kToFloat16) return from_float16(to_float16(a));
  return function == kSin ? __builtin_sinf(a) : __builtin_cosf(a);
}

void map(Function function, Strided to, const Strided* inputs, int64_t groups, int64_t size) {
  const auto one = [&](const auto& body) { map_with<1>(to, inputs, groups, size, body); };
  const auto two = [&](const auto& body) { map_with<2>(to, inputs, groups, size, body); };
  const auto three = [&](const auto& body) { map_with<3>(to, inputs, groups, size, body); };
  if (function < kCopy) return with_activation(static_cast<Activation>(function), one);
  // clang-format off
  switch (function) {
    case kCopy: return one([](Floats a) { return a; });
    case kAdd: return two([](Floats a, Floats b) { return a + b; });
    case kSubtract: return two([](Floats a, Floats b) { return a - b; });
    case kMultiply: return two([](Floats a, Floats b) { return a * b; });
    case kDivide: return two([](Floats a, Floats b) { return a / b; });
    case kMultiplyAdd: return three([](Floats a, Floats b, Floats c) { return a * b + c; });
    case kMaximum: return two([](Floats a, Floats b) { return a != a ? a : greater(a, b); });
    case kMinimum: return two([](Floats a, Floats b) { return a != a ? a : lesser(a, b); });
    case kLess: return two([](Floats a, Floats b) { return a < b ? splat(1) : Floats{}; });
    case kLessOrEqual: return two([](Floats a, Floats b) { return a <= b ? splat(1) : Floats{}; });
    case kEqual: return two([](Floats a, Floats b) { return a == b ? splat(1) : Floats{}; });
    case kWhere: return three([](Floats a, Floats b, Floats c) { return a != 0 ? b : c; });
    case kExp: return one([](Floats a) { return a < -80 ? Floats{} : exponential(a); });
    case kExpm1: return one([](Floats a) { return exponential_less_one(a); });
    case kTanh: return one([](Floats a) { const Floats e = exponential_less_one(a + a); return e / (e + 2); });
    case kSigmoid: return one([](Floats a) { return sigmoid(a); });
    case kAbs: return one([](Floats a) { return (Floats)((Ints)a & 0x7fffffff); });
    case kToBFloat16: return one([](Floats a) {
      return a != a ? a : (Floats)(((Ints)a + 0x7fff + ((Ints)a >> 16 & 1)) & ~0xffff);
    });
    default: break;
  }
  // clang-format on
  for (int64_t group = 0; group < groups; ++group) {
    for (int64_t index = 0; index < size; ++index) {
      const auto at = [&](const Strided& in) -> float& { return in.data[group * in.group_step + index * in.step]; };
      at(to) = rare_function(function, at(inputs[0]), at(inputs[1]));
    }
  }
}

// The sum of term(values) over `count` values, in two chains so that additions overlap.
template <class Term>
INC_INLINE float sum_over(const float* values, int64_t count, const Term& term) {
  Floats even = {}, odd = {};
  int64_t index = 0;
  for (; index + 2 * kLanes <= count; index += 2 * kLanes) {
    even += term(load(values + index)), odd += term(load(values + index + kLanes));
  }
  for (; index < count; index += kLanes) {
    even +=
        lane_numbers() < static_cast<int>(count - index) ? term(load_part(values + index, 1, count - index)) : Floats{};
  }
  return sum_of(even + odd);
}

float reduce(bool greatest, const float* values, int64_t count) {
  if (!greatest) return sum_over(values, count, [](Floats x) { return x; });
  Floats peaks = splat(*values);
  for (int64_t index = 0; index < count; index += kLanes) {
    peaks = greater(peaks, load_part(values + index, 1, count - index));
  }
  return greatest_of(peaks);
}

void normalize(const Norm& given, const float* from, int64_t count, float* to) {
  const Norm norm = given;
  const float mean = norm.centered ? reduce(false, from, count) / count : 0;
  const float squares = sum_over(from, count, [&](Floats x) { return (x - mean) * (x - mean); });
  const float scale = 1 / __builtin_sqrtf(squares / count + norm.epsilon);
  int64_t index = 0;
  for (; index + kLanes <= count; index += kLanes) {
    Floats y = (load(from + index) - mean) * scale;
    if (norm.weight.data) y *= load_as(norm.weight.type, norm.weight.data, index) + norm.offset;
    store(to + index, norm.bias.data ? y + load_as(norm.bias.type, norm.bias.data, index) : y);
  }
  for (; index < count; ++index) {
    float y = (from[index] - mean) * scale;
    if (norm.weight.data) y *= read_float(norm.weight.data, norm.weight.type, index) + norm.offset;
    to[index] = norm.bias.data ? y + read_float(norm.bias.data, norm.bias.type, index) : y;
  }
}

void rotate(Strided to, Strided from, const float* cosines, const float* sines, int64_t groups, int64_t size) {
  const int64_t half = size / 2;
  for (int64_t low = 0; low < half; low += kLanes) {
    const int64_t high = low + half, count = half - low;
    const auto part = [&](const float* values) { return load_part(values, 1, count); };
    const Floats turn[4] = {part(cosines + low), part(sines + low), part(cosines + high), part(sines + high)};
    for (int64_t group = 0; group < groups; ++group) {
      const Floats a = part(from.data + group * from.group_step + low);
      const Floats b = part(from.data + group * from.group_step + high);
      store_part(to.data + group * to.group_step + low, 1, count, a * turn[0] - b * turn[1]);
      store_part(to.data + group * to.group_step + high, 1, count, b * turn[2] + a * turn[3]);
    }
  }
}

void dense(const Vector& given, int64_t outputs, int64_t inputs, float* const* x, int64_t rows, float* sums) {
  const Vector matrix = given;
  int64_t starts[kDenseTile];
  for (int output = 0; output < kDenseTile; ++output) starts[output] = std::min<int64_t>(output, outputs - 1) * inputs;
  with_constant<kDenseRows>(rows, [&](auto count) {
    Floats totals[count][kDenseTile] = {};
    const auto sweep = [&](FloatType type) __attribute__((always_inline)) {
      for (int64_t index = 0; index + kLanes <= inputs; index += kLanes) {
        Floats given[count];
        INC_UNROLL for (int row = 0; row < count; ++row) given[row] = load(x[row] + index);
        INC_UNROLL for (int output = 0; output < kDenseTile; ++output) {
          const Floats weights = load_as(type, matrix.data, starts[output] + index);
          INC_UNROLL for (int row = 0; row < count; ++row) totals[row][output] += weights * given[row];
        }
      }
    };
    matrix.type == kFloat32 ? sweep(kFloat32) : matrix.type == kBFloat16 ? sweep(kBFloat16) : sweep(kFloat16);
    INC_UNROLL for (int row = 0; row < count; ++row) {
      INC_UNROLL for (int output = 0; output < kDenseTile; ++output) {
        sums[row * kDenseTile + output] = sum_of(totals[row][output]);
      }
    }
  });
  for (int64_t index = inputs / kLanes * kLanes; index < inputs; ++index) {
    for (int64_t place = 0; place < rows * kDenseTile; ++place) {
      sums[place] +=
          x[place / kDenseTile][index] * read_float(matrix.data, matrix.type, starts[place % kDenseTile] + index);
    }
  }
}
