// The CUDA prelude: Metal's names on an NVIDIA GPU (sm_80 or later), and the names of metal.h,
// where they are documented. A SIMD group is a warp. The launcher strips the address spaces.

#include <cuda_bf16.h>
#include <cuda_fp16.h>

typedef unsigned char uchar;
typedef unsigned short ushort;
typedef unsigned int uint;

#define METAL_FUNC __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define UNROLL_TWICE _Pragma("unroll 2")
#define ROLLED _Pragma("unroll 1")
#undef INFINITY
#define INFINITY __int_as_float(0x7f800000)

#define threadgroup_position_in_grid blockIdx
#define threadgroups_per_grid gridDim
#define thread_index_in_threadgroup threadIdx.x
#define thread_index_in_simdgroup (threadIdx.x & 31u)
#define simdgroup_index_in_threadgroup (threadIdx.x >> 5)
#define threadgroup_barrier(flags) __syncthreads()

template <typename To, typename From>
METAL_FUNC To as_type(From value) {
  static_assert(sizeof(To) == sizeof(From), "as_type keeps the size");
  To result;
  memcpy(&result, &value, sizeof(To));
  return result;
}

template <typename T>
METAL_FUNC T simd_shuffle(T value, uint lane) {
  return __shfl_sync(0xffffffffu, value, lane);
}

template <typename T>
METAL_FUNC T simd_shuffle_xor(T value, uint mask) {
  return __shfl_xor_sync(0xffffffffu, value, mask);
}

METAL_FUNC float simd_sum(float value) {
  UNROLL for (uint mask = 16; mask; mask >>= 1) value += simd_shuffle_xor(value, mask);
  return value;
}

METAL_FUNC float simd_max(float value) {
  UNROLL for (uint mask = 16; mask; mask >>= 1) value = fmaxf(value, simd_shuffle_xor(value, mask));
  return value;
}

METAL_FUNC uint simd_sum(uint value) { return __reduce_add_sync(0xffffffffu, value); }

METAL_FUNC uint simd_max(uint value) { return __reduce_max_sync(0xffffffffu, value); }

METAL_FUNC uint simd_min(uint value) { return __reduce_min_sync(0xffffffffu, value); }

METAL_FUNC uint simd_prefix_exclusive_sum(uint value) {
  uint total = value;
  UNROLL for (uint step = 1; step < 32; step <<= 1) {
    const uint below = __shfl_up_sync(0xffffffffu, total, step);
    if (thread_index_in_simdgroup >= step) total += below;
  }
  return total - value;
}

namespace metal {

METAL_FUNC int min(int a, int b) { return ::min(a, b); }
METAL_FUNC int max(int a, int b) { return ::max(a, b); }
METAL_FUNC float min(float a, float b) { return fminf(a, b); }
METAL_FUNC float max(float a, float b) { return fmaxf(a, b); }
METAL_FUNC uint popcount(uint x) { return __popc(x); }
METAL_FUNC float abs(float x) { return fabsf(x); }
METAL_FUNC float rint(float x) { return rintf(x); }
METAL_FUNC float fma(float a, float b, float c) { return fmaf(a, b, c); }

namespace fast {

METAL_FUNC float exp(float x) { return __expf(x); }

}  // namespace fast

namespace precise {

METAL_FUNC float exp(float x) { return expf(x); }
METAL_FUNC float log(float x) { return logf(x); }
METAL_FUNC float sqrt(float x) { return sqrtf(x); }
METAL_FUNC float rsqrt(float x) { return rsqrtf(x); }

}  // namespace precise

}  // namespace metal

namespace dsv4 {

typedef __nv_bfloat16 Bfloat;

METAL_FUNC uint4 make_words(uint x, uint y, uint z, uint w) {
  return make_uint4(x, y, z, w);
}

METAL_FUNC float quotient(float a, float b) {
  return __fdividef(a, b);
}

METAL_FUNC float2 unpack_halves(uint word) {
  return __half22float2(as_type<__half2>(word));
}

METAL_FUNC uint pack_bfloats(float low, float high) {
  return as_type<uint>(__floats2bfloat162_rn(low, high));
}

METAL_FUNC void unpack_e4m3(uint word, float* out) {
  UNROLL for (int i = 0; i < 2; ++i) {
    uint halves;
#if __CUDA_ARCH__ >= 890
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(ushort(word >> (16 * i))));
#else
    const uint high = __byte_perm(word, 0, i ? 0x3424 : 0x1404);
    halves = (high & 0x80008000u) | ((high & 0x7f007f00u) >> 1);
#endif
    const float2 pair = unpack_halves(halves);
    out[2 * i] = pair.x;
    out[2 * i + 1] = pair.y;
  }
}

METAL_FUNC float e4m3_unit() {
#if __CUDA_ARCH__ >= 890
  return 1.0f;
#else
  return 256.0f;
#endif
}

}  // namespace dsv4

#include "include/chunks.h"

namespace dsv4 {

METAL_FUNC int tile_row(uint lane) { return lane >> 2; }
METAL_FUNC int tile_quad(uint lane) { return lane & 3; }

METAL_FUNC float quads_total(float value) {
  value += simd_shuffle_xor(value, 1);
  return value + simd_shuffle_xor(value, 2);
}

// Codes are scaled and signed two at a time, in the pairs of bfloat16 that tensor cores take.
template <>
struct Decode<Bfloat> {
  // A byte, read as a subnormal bfloat16, is its value times 2^-133 with no conversion. A bfloat16
  // scale has room for 2^100 of that, so the results stay 2^33 too small.
  static METAL_FUNC float unit() { return 0x1p33f; }

  // `low` and `high` hold eight bytes, and `low_tops` and `high_tops` what goes above each.
  static METAL_FUNC Eight<Bfloat> of_bytes(
      uint low, uint high, uint low_tops, uint high_tops, float scale, float bias) {
    const __nv_bfloat162 both = __floats2bfloat162_rn(scale * 0x1p100f, bias * 0x1p-33f);
    Eight<Bfloat> out;
    UNROLL for (int i = 0; i < 4; ++i) {
      const uint pair =
          __byte_perm(i < 2 ? low : high, i < 2 ? low_tops : high_tops, (i & 1) ? 0x7362 : 0x5140);
      out.words[i] = as_type<uint>(
          __hfma2(as_type<__nv_bfloat162>(pair), __low2bfloat162(both), __high2bfloat162(both)));
    }
    return out;
  }

  static METAL_FUNC Eight<Bfloat> bytes(uint low, uint high, float scale, float bias) {
    return of_bytes(low, high, 0, 0, scale, bias);
  }

  static METAL_FUNC Eight<Bfloat> signed_by(
      uint low, uint high, uint signs, uint last, float scale) {
    // Each multiplication makes shifted copies of the signs, so that one lands on each byte's top.
    const uint first = signs * 0x10204080u, rest = signs * 0x00020408u + (last << 31);
    return of_bytes(low, high, first & 0x80808080u, rest & 0x80808080u, scale, 0.0f);
  }

  // Here the codebook's loads already set the pace, so the signs are not looked up.
  static METAL_FUNC Eight<Bfloat> evenly_signed(
      uint low, uint high, uint signs, const uint4*, float scale) {
    return signed_by(low, high, signs, metal::popcount(signs), scale);
  }

  static METAL_FUNC Eight<Bfloat> e2m1(uint word, float scale) {
    // Three bits of each code choose among the doubled magnitudes.
    const uint codes = word & 0x77777777u, small = 0x03020100u, large = 0x0c080604u;
    const uint even = (word << 4) & 0x80808080u, odd = word & 0x80808080u;
    return of_bytes(__byte_perm(small, large, codes), __byte_perm(small, large, codes >> 16),
                    __byte_perm(even, odd, 0x5140), __byte_perm(even, odd, 0x7362), 0.5f * scale,
                    0.0f);
  }

  static METAL_FUNC Eight<Bfloat> levels(uint word, const uint4* table, float scale) {
    // Three bits of each code choose a level in each half of the 16, and the fourth one of those.
    const uint4 all = table[64];
    const uint codes = word & 0x77777777u, halves = ((word >> 1) & 0x44444444u) | 0x32103210u;
    uint chosen[2];
    UNROLL for (int i = 0; i < 2; ++i) {
      chosen[i] = __byte_perm(__byte_perm(all.x, all.y, codes >> (16 * i)),
                              __byte_perm(all.z, all.w, codes >> (16 * i)), halves >> (16 * i));
    }
    return bytes(chosen[0], chosen[1], scale, -128.0f * scale);
  }

  static METAL_FUNC Eight<Bfloat> signed_bytes(uint low, uint high, float scale) {
    // A byte placed in the second byte of the float 32768.0 adds itself to it.
    float v[8];
    UNROLL for (int i = 0; i < 8; ++i) {
      const uint raised =
          __byte_perm((i < 4 ? low : high) ^ 0x80808080u, 0x47000000u, 0x7604u | ((i % 4) << 4));
      v[i] = fmaf(as_type<float>(raised), scale, -32896.0f * scale);
    }
    return Eight<Bfloat>::of(v);
  }
};

enum { RIGHT_COLUMNS = 1 };

METAL_FUNC int right_column(uint lane) { return tile_row(lane); }
METAL_FUNC int right_chunk(uint lane) { return tile_quad(lane); }

// Both sides hold whole chunks. mma.sync then sums the columns in another order than it documents,
// which changes nothing, since the order is the same on both sides.
template <typename T>
METAL_FUNC Right<T> make_right(const Eight<T>* columns, uint) {
  return {columns[0]};
}

#define DSV4_MMA(shape_and_types, a0, a1, a2, a3, b0, b1)                                     \
  asm("mma.sync.aligned." shape_and_types ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "      \
      "{%0,%1,%2,%3};"                                                                        \
      : "+f"(tile.upper[0]), "+f"(tile.upper[1]), "+f"(tile.lower[0]), "+f"(tile.lower[1])    \
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1))

METAL_FUNC void multiply_add(
    Tile& tile, const Left<__nv_bfloat16>& a, const Right<__nv_bfloat16>& b) {
  UNROLL for (int i = 0; i < 4; i += 2) {
    DSV4_MMA("m16n8k16.row.col.f32.bf16.bf16", a.upper.words[i], a.lower.words[i],
             a.upper.words[i + 1], a.lower.words[i + 1], b.chunk.words[i], b.chunk.words[i + 1]);
  }
}

// The part of a float that TF32 holds, or the rest.
METAL_FUNC uint tf32_part(float x, bool rest) {
  const uint head = (as_type<uint>(x) + 0x1000u) & 0xffffe000u;
  return rest ? as_type<uint>(x - as_type<float>(head)) : head;
}

// float32 as three TF32 products. Tensor cores truncate as they add, so these start from zero and
// join the running sum by ordinary additions.
METAL_FUNC void multiply_add(Tile& total, const Left<float>& a, const Right<float>& b) {
  Tile tile = {};
  UNROLL for (int term = 0; term < 3; ++term) {
    const bool left = term == 0, right = term == 1;
    UNROLL for (int i = 0; i < 8; i += 2) {
      DSV4_MMA("m16n8k8.row.col.f32.tf32.tf32", tf32_part(a.upper.v[i], left),
               tf32_part(a.lower.v[i], left), tf32_part(a.upper.v[i + 1], left),
               tf32_part(a.lower.v[i + 1], left), tf32_part(b.chunk.v[i], right),
               tf32_part(b.chunk.v[i + 1], right));
    }
  }
  UNROLL for (int i = 0; i < 2; ++i) {
    total.upper[i] += tile.upper[i];
    total.lower[i] += tile.lower[i];
  }
}

// The products of each lane's own chunks land on the tile's diagonal. The rest of the tile is
// wasted, which is still quicker than converting the chunks to float.
template <typename T>
METAL_FUNC void multiply_lanes(Tile& tile, const Left<T>& left, const Eight<T>& input) {
  multiply_add(tile, left, Right<T>{input});
}

METAL_FUNC float lane_share(const float* sums, uint lane) {
  const int row = tile_row(lane);
  return row >> 1 != tile_quad(lane) ? 0.0f : (row & 1) ? sums[1] : sums[0];
}

}  // namespace dsv4
