// The library is plain C at its edge, and links to neither Python nor libtorch.
// Callers check shapes and types. Only a program's are checked here.
#pragma once

#ifdef _WIN32
#define INC_EXPORT extern "C" __declspec(dllexport)
#else
#define INC_EXPORT extern "C" __attribute__((visibility("default")))
#endif
// With a check at each access, or with emulated vectors, the unrolled kernels take many minutes to compile.
#if defined(INC_SANITIZED) || defined(INC_EMULATED)
#define INC_INLINE inline
#define INC_UNROLL
#else
#define INC_INLINE inline __attribute__((always_inline))
#define INC_UNROLL _Pragma("GCC unroll 16")
#endif

namespace inc {

enum Status : int { kOk = 0, kOutOfMemory = 1, kFaulty = 2 };

}  // namespace inc
