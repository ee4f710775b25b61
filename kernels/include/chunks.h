// Chunks: eight consecutive values, the unit of every wide load and store.
//
// Memory is addressed as uint4 words in any address space. A chunk of a 2-byte type is one word,
// and a chunk of float is two.

namespace dsv4 {

METAL_FUNC void spread(uint4 words, thread uint* out) {
  out[0] = words.x;
  out[1] = words.y;
  out[2] = words.z;
  out[3] = words.w;
}

// Stand-ins for the 2-byte types, whose names differ between platforms.
struct Brain { ushort bits; };
struct Half { ushort bits; };

template <typename T>
struct Values {
  // Value `i` of the T that are packed in `words`.
  static METAL_FUNC float at(const thread uint* words, int i) {
    if (sizeof(T) == 4) return as_type<float>(words[i]);
    return as_type<float>((i & 1) ? words[i >> 1] & 0xffff0000u : words[i >> 1] << 16);
  }
};

template <>
struct Values<Half> {
  static METAL_FUNC float at(const thread uint* words, int i) {
    const float2 pair = unpack_halves(words[i >> 1]);
    return (i & 1) ? pair.y : pair.x;
  }
};

template <typename T, typename P, typename I>
METAL_FUNC void load_chunk(P words, I chunk, thread float* out) {
  constexpr int COUNT = sizeof(T) / 2;
  uint raw[4 * COUNT];
  UNROLL for (int i = 0; i < COUNT; ++i) spread(words[chunk * COUNT + i], raw + 4 * i);
  UNROLL for (int i = 0; i < 8; ++i) out[i] = Values<T>::at(raw, i);
}

// Word `i` of the chunk that holds `v` as float or bfloat.
template <typename T>
METAL_FUNC uint4 chunk_word(const thread float* v, int i) {
  if (sizeof(T) == 4) {
    return make_words(as_type<uint>(v[4 * i]), as_type<uint>(v[4 * i + 1]),
                      as_type<uint>(v[4 * i + 2]), as_type<uint>(v[4 * i + 3]));
  }
  return make_words(pack_bfloats(v[0], v[1]), pack_bfloats(v[2], v[3]), pack_bfloats(v[4], v[5]),
                    pack_bfloats(v[6], v[7]));
}

template <typename T, typename P, typename I>
METAL_FUNC void store_chunk(P words, I chunk, const thread float* v) {
  constexpr int COUNT = sizeof(T) / 2;
  UNROLL for (int i = 0; i < COUNT; ++i) words[chunk * COUNT + i] = chunk_word<T>(v, i);
}

template <typename T>
METAL_FUNC const device uint4* words_of(const device T* data) {
  return (const device uint4*)data;
}

METAL_FUNC float sum_of_squares(const thread float* v) {
  float sum = 0.0f;
  UNROLL for (int i = 0; i < 8; ++i) sum = metal::fma(v[i], v[i], sum);
  return sum;
}

METAL_FUNC void scale_chunk(thread float* v, float factor) {
  UNROLL for (int i = 0; i < 8; ++i) v[i] *= factor;
}

// 2^(byte - 127).
METAL_FUNC float power_of_two(uint byte) {
  return as_type<float>(byte << 23);
}

METAL_FUNC void decode_e4m3(uint low, uint high, uint scale, thread float* out) {
  unpack_e4m3(low, out);
  unpack_e4m3(high, out + 4);
  scale_chunk(out, power_of_two(scale) * e4m3_unit());
}

// Eight E2M1 codes, the first in the lowest nibble. A code's bits, placed in a half, are its value
// divided by 2^14.
METAL_FUNC void decode_e2m1(uint word, float scale, thread float* out) {
  const float factor = scale * 16384.0f;
  UNROLL for (int i = 0; i < 4; ++i) {
    const uint top = word << (12 - 4 * i);
    const float2 pair = unpack_halves((top & 0x80008000u) | ((top >> 3) & 0x0e000e00u));
    out[i] = pair.x * factor;
    out[i + 4] = pair.y * factor;
  }
}

// A chunk on its way into a product with T. A prelude may hold it in a narrower form.
template <typename T>
struct Eight {
  float v[8];

  static METAL_FUNC Eight of(const thread float* values) {
    Eight out;
    UNROLL for (int i = 0; i < 8; ++i) out.v[i] = values[i];
    return out;
  }

  template <typename P, typename I>
  static METAL_FUNC Eight load(P words, I chunk) {
    Eight out;
    load_chunk<T>(words, chunk, out.v);
    return out;
  }

  // What the results of the next three must be multiplied by.
  static METAL_FUNC float unit() { return 1.0f; }

  // `byte * scale + bias` for eight bytes.
  static METAL_FUNC Eight scaled(uint low, uint high, float scale, float bias) {
    Eight out;
    UNROLL for (int i = 0; i < 8; ++i) {
      out.v[i] = metal::fma(float(((i < 4 ? low : high) >> (8 * (i & 3))) & 255u), scale, bias);
    }
    return out;
  }

  // `byte * scale` for eight bytes under 64, each negated if its bit of `signs` is set. Those are
  // seven bits; the eighth makes their number even.
  static METAL_FUNC Eight signed_by(uint low, uint high, uint signs, float scale) {
    signs |= (metal::popcount(signs) & 1u) << 7;
    // The product puts one sign bit in each byte; 64 + m is m ^ 64, and 64 - m is (m ^ 63) + 1.
    const uint a = ((signs & 15u) * 0x00204081u) & 0x01010101u;
    const uint b = ((signs >> 4) * 0x00204081u) & 0x01010101u;
    return scaled((low ^ (0x40404040u - a)) + a, (high ^ (0x40404040u - b)) + b, scale,
                  -64.0f * scale);
  }

  static METAL_FUNC Eight e2m1(uint word, float scale) {
    Eight out;
    decode_e2m1(word, scale, out.v);
    return out;
  }
};

// The two operands that need no prelude's help; see metal.h for what a lane holds of them.
template <typename T>
struct Left {
  Eight<T> upper;
  Eight<T> lower;
};

struct Tile {
  float upper[2];
  float lower[2];
};

// Add a lane's own products to its first column, without the help of matrix tiles.
template <typename T>
METAL_FUNC void multiply_chunks(
    thread Tile& tile, const thread Left<T>& left, const thread Eight<T>& input) {
  UNROLL for (int i = 0; i < 8; ++i) {
    tile.upper[0] = metal::fma(left.upper.v[i], input.v[i], tile.upper[0]);
    tile.lower[0] = metal::fma(left.lower.v[i], input.v[i], tile.lower[0]);
  }
}

// An integer that orders as `x` does; 0 for -inf. Adding zero makes -0 equal to +0.
METAL_FUNC uint rank_of(float x) {
  const uint bits = as_type<uint>(x + 0.0f);
  if (bits == 0xff800000u) return 0u;
  return (bits & 0x80000000u) ? ~bits : bits | 0x80000000u;
}

METAL_FUNC float logistic(float x) {
  return 1.0f / (1.0f + metal::precise::exp(-x));
}

}  // namespace dsv4
