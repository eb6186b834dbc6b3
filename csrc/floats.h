// The float types that cross the interface. All arithmetic inside is float32.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#include "export.h"

namespace inc {

enum FloatType : int64_t { kFloat32 = 0, kBFloat16 = 1, kFloat16 = 2 };

INC_INLINE int64_t size_of(FloatType type) { return type == kFloat32 ? 4 : 2; }

template <class T>
INC_INLINE T read(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
INC_INLINE void write(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

INC_INLINE float from_bfloat16(uint16_t value) {
  const uint32_t bits = uint32_t{value} << 16;
  return read<float>(&bits);
}

INC_INLINE uint16_t to_bfloat16(float value) {
  const uint32_t bits = read<uint32_t>(&value);
  return value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

inline float from_float16(uint16_t value) {
  const uint32_t exponent = value >> 10 & 31, fraction = value & 1023;
  const uint32_t bits = (exponent == 31 ? 255 : exponent + 112) << 23 | fraction << 13;
  const float magnitude = exponent ? read<float>(&bits) : fraction * 0x1p-24f;
  return value >> 15 ? -magnitude : magnitude;
}

inline uint16_t to_float16(float value) {
  const uint16_t sign = std::signbit(value) ? 0x8000 : 0;
  const float magnitude = std::fabs(value);
  if (value != value) return 0x7e00;
  if (magnitude >= 65520.f) return sign | 0x7c00;
  if (magnitude < 0x1p-14f) return sign | static_cast<uint16_t>(std::nearbyint(magnitude * 0x1p24f));
  const uint32_t bits = read<uint32_t>(&magnitude) - (112u << 23);
  return sign | (bits + 0xfff + (bits >> 13 & 1)) >> 13;
}

INC_INLINE float read_float(const void* values, FloatType type, int64_t index) {
  const uint8_t* at = static_cast<const uint8_t*>(values) + index * size_of(type);
  if (type == kFloat32) return read<float>(at);
  return type == kBFloat16 ? from_bfloat16(read<uint16_t>(at)) : from_float16(read<uint16_t>(at));
}

// A model's own parameter, read where it lies. Null `data` means that there is none.
struct Vector {
  const uint8_t* data;
  FloatType type;
};

INC_INLINE void write_float(void* values, FloatType type, int64_t index, float value) {
  uint8_t* at = static_cast<uint8_t*>(values) + index * size_of(type);
  if (type == kFloat32) return write(at, value);
  write(at, type == kBFloat16 ? to_bfloat16(value) : to_float16(value));
}

}  // namespace inc
