// The arithmetic of SIMD-group operations, done once for all lanes.
#pragma once

#include "abi.h"

namespace emu {

// A butterfly, so that float sums round as a GPU's do rather than as a running total does.
template <typename T, typename F>
void reduce(State& state, u32 lanes, F combine) {
  T values[kLanes];
  __builtin_memcpy(values, state.in, sizeof values);
  if (lanes == kLanes) {
#pragma clang loop unroll(full)
    for (u32 step = kLanes / 2; step; step /= 2)
      for (u32 i = 0; i < step; ++i) values[i] = combine(values[i], values[i + step]);
  } else {
    for (u32 i = 1; i < lanes; ++i) values[0] = combine(values[0], values[i]);
  }
  for (u32& out : state.out) out = __builtin_bit_cast(u32, values[0]);
}

template <typename T>
void arithmetic(State& state, Op op, u32 lanes) {
  switch (op) {
    case kSum:
      return reduce<T>(state, lanes, [](T a, T b) { return a + b; });
    case kProduct:
      return reduce<T>(state, lanes, [](T a, T b) { return a * b; });
    case kMax:
      return reduce<T>(state, lanes, [](T a, T b) { return a < b || a != a ? b : a; });
    case kMin:
      return reduce<T>(state, lanes, [](T a, T b) { return b < a || a != a ? b : a; });
    default:
      T total = 0;
      for (u32 i = 0; i < lanes; ++i) {
        state.out[i] = __builtin_bit_cast(u32, total);
        total += __builtin_bit_cast(T, state.in[i]);
      }
  }
}

inline void multiply_accumulate(State& state) {
  typedef float Row __attribute__((ext_vector_type(8), may_alias));
  for (u32 i = 0; i < 8; ++i) {
    Row sum = ((Row*)state.c)[i];
    for (u32 k = 0; k < 8; ++k) sum += state.a[i * 8 + k] * ((Row*)state.b)[k];
    ((Row*)state.d)[i] = sum;
  }
}

inline void collective(State& state, Op op, Number number, u32 lanes) {
  switch (op) {
    case kExchange:
      __builtin_memcpy(state.out, state.in, sizeof state.out);
      for (u32 i = lanes; i < kLanes; ++i) state.out[i] = ~0u;  // missing lanes hold garbage
      return;
    case kMatrix:
      return multiply_accumulate(state);
    case kAnd:
      return reduce<u32>(state, lanes, [](u32 a, u32 b) { return a & b; });
    case kOr:
      return reduce<u32>(state, lanes, [](u32 a, u32 b) { return a | b; });
    case kXor:
      return reduce<u32>(state, lanes, [](u32 a, u32 b) { return a ^ b; });
    default:
      if (number == kFloat) return arithmetic<float>(state, op, lanes);
      if (number == kInt) return arithmetic<int>(state, op, lanes);
      return arithmetic<u32>(state, op, lanes);
  }
}

}  // namespace emu
