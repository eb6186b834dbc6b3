// Working memory that a calling thread keeps between calls.
#pragma once

#include <cstdint>
#include <memory>
#include <new>
#include <utility>

#include "export.h"

namespace inc {

// Under ASan no memory is kept, or what is left of a larger call would hide an overrun.
#ifdef INC_SANITIZED
constexpr bool kKeepsMemory = false;
#else
constexpr bool kKeepsMemory = true;
#endif
inline thread_local int64_t calls = 0;

template <class T>
class Scratch {
 public:
  // Room for `count` values, on a cache line. What it held before is lost.
  void reserve(int64_t count) {
    if (!kKeepsMemory && std::exchange(call_, calls) != calls) capacity_ = 0;
    if (count > capacity_) {
      capacity_ = 0;
      memory_.reset();
      memory_.reset(new Line[count * sizeof(T) / sizeof(Line) + 1]);
      capacity_ = count;
    }
  }
  T* data() const { return reinterpret_cast<T*>(memory_.get()); }

 private:
  struct alignas(64) Line {
    char bytes[64];
  };
  std::unique_ptr<Line[]> memory_;
  int64_t capacity_ = 0, call_ = 0;
};

// One for each type and calling thread. On Windows, an exported function can't declare a thread_local itself.
template <class T>
T& kept_by_caller() {
  thread_local T kept;
  return kept;
}

// No exception may cross the C interface.
template <class Work>
Status guarded(const Work& work) {
  if (!kKeepsMemory) ++calls;
  try {
    work();
    return kOk;
  } catch (const std::bad_alloc&) {
    return kOutOfMemory;
  }
}

}  // namespace inc
