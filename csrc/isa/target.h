// Each instruction set's file compiles for its own instructions between INC_TARGET and INC_END_TARGET, inside an
// unnamed namespace. Every header that other files include too comes before that, so the linker can never pick a
// vector copy of a shared inline function for a CPU that lacks the instructions.
#pragma once

#include <type_traits>
#include <utility>

#include "../kernels.h"
#include "../runtime/op_kernels.h"

#define INC_PRAGMA(text) _Pragma(#text)
#if defined(INC_EMULATED)
#define INC_TARGET(features)
#define INC_END_TARGET
#elif defined(__clang__)
#define INC_TARGET(features) INC_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define INC_END_TARGET INC_PRAGMA(clang attribute pop)
#else
#define INC_TARGET(features) INC_PRAGMA(GCC push_options) INC_PRAGMA(GCC target(features))
#define INC_END_TARGET INC_PRAGMA(GCC pop_options)
#endif
