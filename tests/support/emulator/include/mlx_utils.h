// Stands in for the utility header that MLX puts before every custom kernel.
#pragma once

#include <metal_stdlib>

using namespace metal;

typedef bfloat bfloat16_t;
typedef half float16_t;

template <typename T>
struct Limits {
  static constexpr T finite_max = numeric_limits<T>::max();
  static constexpr T finite_min = numeric_limits<T>::lowest();
  static constexpr T max = __is_integral(T) ? finite_max : numeric_limits<T>::infinity();
  static constexpr T min = __is_integral(T) ? finite_min : T(-numeric_limits<T>::infinity());
};

template <typename T, typename U>
EMU_INLINE T ceildiv(T count, U step) { return (count + step - 1) / step; }

EMU_INLINE float log1p(float x) { return __builtin_log1pf(x); }
EMU_INLINE bfloat log1p(bfloat x) { return bfloat(__builtin_log1pf(x)); }
EMU_INLINE float hypot(float x, float y) { return __builtin_hypotf(x, y); }
EMU_INLINE ushort bfloat16_to_uint16(bfloat x) { return as_type<ushort>(x); }
EMU_INLINE bfloat uint16_to_bfloat16(ushort x) { return as_type<bfloat>(x); }

#define MLX_MTL_PRAGMA_UNROLL _Pragma("clang loop unroll(full)")
#define MTL_CONST constant

// The rest are here only to clash: no other global can share a namespace's name.
namespace mlx {}
namespace WorkPerThread {}
namespace LoopedElemToLoc {}
namespace ConditionalType {}
namespace cast_to {}
namespace complex_t {}
namespace complex32_t {}
namespace complex64_t {}
namespace is_complex_v {}
namespace elem_to_loc {}
namespace elem_to_loc_1 {}
namespace elem_to_loc_2 {}
namespace elem_to_loc_3 {}
namespace schedule_row_tile {}
namespace MAX_REDUCE_SPECIALIZED_DIMS {}
namespace REDUCE_N_READS {}
namespace REDUCE_N_WRITES {}
namespace SOFTMAX_N_READS {}
namespace RMS_N_READS {}
namespace RMS_LOOPED_LIMIT {}
namespace CROSS_ENTROPY_N_READS {}
