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

// A chunk of quantised values before scaling: value i is `v[i] * place[i] * scale + bias`.
//
// Shifts and integer-to-float conversions run at a quarter rate on Apple's GPUs, so a code is only
// masked, and then read as a subnormal half. `place` is the power of two that makes up for its
// position. It and `biased` are known at compile time, and take no registers.
struct Codes {
  float v[8];
  float place[8];
  float scale;
  float bias;
  bool biased;
};

// The caller fills in `v`.
METAL_FUNC Codes codes_times(float scale) {
  Codes codes = {};
  UNROLL for (int i = 0; i < 8; ++i) codes.place[i] = 1.0f;
  codes.scale = scale;
  return codes;
}

METAL_FUNC void scale_codes(const thread Codes& codes, thread float* out) {
  UNROLL for (int i = 0; i < 8; ++i) {
    const float scale = codes.scale * codes.place[i];
    out[i] = codes.biased ? metal::fma(codes.v[i], scale, codes.bias) : codes.v[i] * scale;
  }
}

// Chunk j of the unsigned integers of BITS bits that are packed in `words`, lowest bits first.
template <int BITS>
METAL_FUNC Codes integer_codes(const thread uint* words, int j, float scale, float bias) {
  // A half whose bits, read as an integer, are under 2^11 is that integer divided by 2^24.
  Codes codes = codes_times(scale * 16777216.0f);
  codes.bias = bias;
  codes.biased = true;
  constexpr uint MASK = (1u << BITS) - 1u;
  UNROLL for (int i = 0; i < 8; ++i) {
    const int bit = (8 * j + i) * BITS;
    const int place = 8 % BITS == 0 ? bit % 8 : i % (11 / BITS) * BITS;
    const int word = (bit - place) / 32, shift = (bit - place) % 32;
    if (8 % BITS == 0) {
      // One mask serves the codes at the same place in both halves of the word.
      const uint both = (words[word] >> (shift % 16)) & ((MASK * 0x00010001u) << place);
      const float2 pair = unpack_halves(both);
      codes.v[i] = shift < 16 ? pair.x : pair.y;
    } else {
      uint bits = words[word] >> shift;
      if (shift + place + BITS > 32) bits |= words[(word + 1) % BITS] << ((32 - shift) & 31);
      codes.v[i] = unpack_halves(bits & (MASK << place)).x;
    }
    codes.place[i] = 1.0f / float(1 << place);
  }
  return codes;
}

// Eight magnitudes under 128, a byte each. The sign of byte n of a word is the top bit of byte
// (n + 1) % 4 of its word in `signs`. One rotation and two masks then make four signed halves.
METAL_FUNC Codes signed_codes(uint low, uint high, uint2 signs, float scale) {
  Codes codes = codes_times(scale * 16777216.0f);
  UNROLL for (int n = 0; n < 4; ++n) {
    const int i = n / 2 * 4 + n % 2;
    const uint word = n < 2 ? low | signs.x : high | signs.y;
    const float2 pair = unpack_halves((n % 2 ? (word >> 8) | (word << 24) : word) & 0x807f807fu);
    codes.v[i] = pair.x;
    codes.v[i + 2] = pair.y;
  }
  return codes;
}

METAL_FUNC Codes e4m3_codes(uint low, uint high, uint scale) {
  Codes codes = codes_times(power_of_two(scale) * e4m3_unit());
  unpack_e4m3(low, codes.v);
  unpack_e4m3(high, codes.v + 4);
  return codes;
}

// Eight E2M1 codes, the first in the lowest nibble. Each becomes the upper byte of a half, which
// is then its value divided by 2^14.
METAL_FUNC Codes e2m1_codes(uint word, float scale) {
  Codes codes = codes_times(scale * 16384.0f);
  const uint even = ((word & 0x07070707u) << 1) | ((word & 0x08080808u) << 4);
  const uint odd = ((word >> 3) & 0x0e0e0e0eu) | (word & 0x80808080u);
  UNROLL for (int i = 0; i < 4; ++i) {
    const float2 pair = unpack_halves((((i & 1) ? odd : even) << (i < 2 ? 8 : 0)) & 0xff00ff00u);
    codes.v[i] = pair.x;
    codes.v[i + 4] = pair.y;
  }
  return codes;
}

METAL_FUNC void decode_e4m3(uint low, uint high, uint scale, thread float* out) {
  const Codes codes = e4m3_codes(low, high, scale);
  scale_codes(codes, out);
}

METAL_FUNC void decode_e2m1(uint word, float scale, thread float* out) {
  const Codes codes = e2m1_codes(word, scale);
  scale_codes(codes, out);
}

// A chunk as an operand of a product in T.
template <typename T>
struct Eight {
  float v[8];

  static METAL_FUNC Eight of(const thread float* values) {
    Eight out;
    UNROLL for (int i = 0; i < 8; ++i) out.v[i] = values[i];
    return out;
  }

  static METAL_FUNC Eight of_codes(Codes codes) {
    Eight out;
    scale_codes(codes, out.v);
    return out;
  }

  template <typename P, typename I>
  static METAL_FUNC Eight load(P words, I chunk) {
    Eight out;
    load_chunk<T>(words, chunk, out.v);
    return out;
  }
};

// bfloat16 stays packed, in half the registers.
template <>
struct Eight<Bfloat> {
  uint words[4];

  static METAL_FUNC Eight of(const thread float* v) {
    Eight out;
    UNROLL for (int i = 0; i < 4; ++i) out.words[i] = pack_bfloats(v[2 * i], v[2 * i + 1]);
    return out;
  }

  static METAL_FUNC Eight of_codes(Codes codes) {
    float v[8];
    scale_codes(codes, v);
    return of(v);
  }

  template <typename P, typename I>
  static METAL_FUNC Eight load(P words, I chunk) {
    Eight out;
    spread(words[chunk], out.words);
    return out;
  }
};

// Products without matrix tiles decode to Eight<Codes>, and scale each chunk's sum once.
template <>
struct Eight<Codes> {
  Codes codes;

  static METAL_FUNC Eight of_codes(Codes codes) { return {codes}; }
};

METAL_FUNC float value_of(const thread Eight<float>& chunk, int i) {
  return chunk.v[i];
}

METAL_FUNC float value_of(const thread Eight<Bfloat>& chunk, int i) {
  return Values<Brain>::at(chunk.words, i);
}

// The decodings for which a prelude may have quicker instructions.
template <typename T>
struct Decode {
  // What the results of all but `signed_bytes` must be multiplied by.
  static METAL_FUNC float unit() { return 1.0f; }

  // `byte * scale + bias` for eight bytes.
  static METAL_FUNC Eight<T> bytes(uint low, uint high, float scale, float bias) {
    const uint words[2] = {low, high};
    return Eight<T>::of_codes(integer_codes<8>(words, 0, scale, bias));
  }

  // Eight magnitudes, each negated if its bit of `signs` is set. Those are seven bits; the eighth
  // is the lowest bit of `last`.
  static METAL_FUNC Eight<T> signed_by(uint low, uint high, uint signs, uint last, float scale) {
    // Each multiplication makes shifted copies of the signs, so that one lands on each byte's top.
    uint2 tops;
    tops.x = (signs * 0x20408010u) & 0x80808080u;
    tops.y = (signs * 0x02040800u + (last & 1u) * 128u) & 0x80808080u;
    return Eight<T>::of_codes(signed_codes(low, high, tops, scale));
  }

  // The same where the eighth sign makes their number even. `table` has what `signed_codes` takes
  // for any seven signs, which spares a popcount and three multiplications.
  static METAL_FUNC Eight<T> evenly_signed(
      uint low, uint high, uint signs, const threadgroup uint4* table, float scale) {
    return Eight<T>::of_codes(
        signed_codes(low, high, ((const threadgroup uint2*)table)[signs], scale));
  }

  static METAL_FUNC Eight<T> e2m1(uint word, float scale) {
    return Eight<T>::of_codes(e2m1_codes(word, scale));
  }

  // Eight nibbles that each choose one of 16 levels. `table` has 256 pairs of halves, one for each
  // byte of `word`, and after them each level plus 128 as a byte.
  static METAL_FUNC Eight<T> levels(uint word, const threadgroup uint4* table, float scale) {
    Codes codes = codes_times(scale);
    UNROLL for (int i = 0; i < 4; ++i) {
      const float2 pair = unpack_halves(((const threadgroup uint*)table)[(word >> (8 * i)) & 255u]);
      codes.v[2 * i] = pair.x;
      codes.v[2 * i + 1] = pair.y;
    }
    return Eight<T>::of_codes(codes);
  }

  // Eight two's-complement bytes times `scale`.
  static METAL_FUNC Eight<T> signed_bytes(uint low, uint high, float scale) {
    const uint words[2] = {low ^ 0x80808080u, high ^ 0x80808080u};
    return Eight<T>::of_codes(integer_codes<8>(words, 0, scale, -128.0f * scale));
  }
};

// The operands of a tile product; see metal.h for what a lane holds of each.
template <typename T>
struct Left {
  Eight<T> upper;
  Eight<T> lower;
};

template <typename T>
struct Right {
  Eight<T> chunk;
};

struct Tile {
  float upper[2];
  float lower[2];
};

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
