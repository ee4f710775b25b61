// Decoders of GGUF's block formats, as formats/blocks.py lays them out. See weights.h first.

#include "include/weights.h"

namespace dsv4 {

struct Q8_0 {
  enum { WEIGHT_BITS = 256, SCALE_BITS = 16, CODEBOOK_WORDS = 0 };
  enum { CODED = 0, JOINS = 1 };
  struct Span { uint words[8]; float scale; };

  static METAL_FUNC Span fetch(Planes row, int s) {
    Span span;
    fetch_words<8>(row.weight + 32 * s, span.words);
    span.scale = fetch_value<Half>(row.scales, s);
    return span;
  }

  template <typename T>
  static METAL_FUNC Eight<T> decode(const thread Span& span, int j, const threadgroup uint4*) {
    return Decode<T>::signed_bytes(span.words[2 * j], span.words[2 * j + 1], span.scale);
  }
};

struct Q2_K {
  enum { WEIGHT_BITS = 80, SCALE_BITS = 4, CODEBOOK_WORDS = 0 };
  enum { CODED = 1, JOINS = 1 };
  struct Span { uint words[8]; uint steps; uint scales; uint shift; };

  static METAL_FUNC Span fetch(Planes row, int s) {
    const device uchar* block = row.weight + 80 * (s >> 3);
    Span span;
    fetch_words<8>(block + 16 + 8 * (s & 4), span.words);
    span.steps = ((const device ushort*)block)[s & 7];
    span.scales = ((const device uint*)row.scales)[s >> 3];
    span.shift = 2 * (s & 3);
    return span;
  }

  template <typename T>
  static METAL_FUNC Eight<T> decode(const thread Span& span, int j, const threadgroup uint4*) {
    const float2 d = unpack_halves(span.scales);
    const uint step = span.steps >> (8 * (j / 2));
    // The codes stay where they are in their bytes, and the scale makes up for it.
    const uint mask = 0x03030303u << span.shift;
    return Decode<T>::bytes(span.words[2 * j] & mask, span.words[2 * j + 1] & mask,
                            d.x * power_of_two(127u - span.shift) * float(step & 15u),
                            -d.y * float((step >> 4) & 15u));
  }
};

// Q4_K, and Q5_K, which adds a fifth bit to each code. `steps`, here and in the other formats, are
// the small integer scales of a block's sub-blocks.
template <int BITS>
struct SixBitSteps {
  enum { BYTES = 16 + 32 * BITS, WEIGHT_BITS = BYTES, SCALE_BITS = 0, CODEBOOK_WORDS = 0 };
  enum { CODED = 1, JOINS = 1 };
  struct Span { uint head[4]; uint low[8]; uint high[8]; int index; };

  static METAL_FUNC Span fetch(Planes row, int s) {
    const device uchar* block = row.weight + BYTES * (s >> 3);
    Span span;
    fetch_words<4>(block, span.head);
    fetch_words<8>(block + BYTES - 128 + 16 * (s & 6), span.low);
    if (BITS == 5) fetch_words<8>(block + 16, span.high);
    span.index = s & 7;
    return span;
  }

  template <typename T>
  static METAL_FUNC Eight<T> decode(const thread Span& span, int j, const threadgroup uint4*) {
    const int at = 8 * (span.index & 3);
    const uint a = span.head[1] >> at, b = span.head[2] >> at, c = span.head[3] >> at;
    const uint step = span.index < 4 ? a & 63u : (c & 15u) | ((a >> 2) & 48u);
    const uint least = span.index < 4 ? b & 63u : ((c >> 4) & 15u) | ((b >> 2) & 48u);
    const float2 d = unpack_halves(span.head[0]);
    uint codes[2];
    UNROLL for (int i = 0; i < 2; ++i) {
      codes[i] = (span.low[2 * j + i] >> (4 * (span.index & 1))) & 0x0f0f0f0fu;
      if (BITS == 5) codes[i] |= ((span.high[2 * j + i] >> span.index) & 0x01010101u) << 4;
    }
    return Decode<T>::bytes(codes[0], codes[1], d.x * float(step), -d.y * float(least));
  }
};

typedef SixBitSteps<4> Q4_K;
typedef SixBitSteps<5> Q5_K;

struct Q6_K {
  enum { WEIGHT_BITS = 208, SCALE_BITS = 2, CODEBOOK_WORDS = 0 };
  enum { CODED = 1, JOINS = 1 };
  struct Span { uint low[8]; uint high[8]; uint steps; float scale; int index; };

  static METAL_FUNC Span fetch(Planes row, int s) {
    const device uchar* block = row.weight + 208 * (s >> 3);
    Span span;
    fetch_words<8>(block + 16 * (s & 4) + 32 * (s & 1), span.low);
    fetch_words<8>(block + 128 + 8 * (s & 4), span.high);
    span.steps = ((const device ushort*)(block + 192))[s & 7];
    span.scale = fetch_value<Half>(row.scales, s >> 3);
    span.index = s & 3;
    return span;
  }

  template <typename T>
  static METAL_FUNC Eight<T> decode(const thread Span& span, int j, const threadgroup uint4*) {
    const float scale = span.scale * float(as_type<int>(span.steps << (j < 2 ? 24 : 16)) >> 24);
    uint codes[2];
    UNROLL for (int i = 0; i < 2; ++i) {
      codes[i] = (span.low[2 * j + i] >> (2 * (span.index & 2))) & 0x0f0f0f0fu;
      codes[i] |= ((span.high[2 * j + i] >> (2 * span.index)) & 0x03030303u) << 4;
    }
    return Decode<T>::bytes(codes[0], codes[1], scale, -32.0f * scale);
  }
};

struct CodebookSpan {
  uint2 codes;
  uint steps;
  float scale;
};

struct IQ2_XXS {
  enum { WEIGHT_BITS = 64, SCALE_BITS = 2, CODEBOOK_WORDS = 512 };
  enum { CODED = 1, JOINS = 1 };
  typedef CodebookSpan Span;

  static METAL_FUNC Span fetch(Planes row, int s) {
    Span span;
    span.codes = ((const device uint2*)row.weight)[s];
    span.steps = 0;
    span.scale = fetch_value<Half>(row.scales, s >> 3);
    return span;
  }

  template <typename T>
  static METAL_FUNC Eight<T> decode(
      const thread Span& span, int j, const threadgroup uint4* table) {
    const uint2 entry = ((const threadgroup uint2*)table)[(span.codes.x >> (8 * j)) & 255u];
    const float scale = span.scale * (float(span.codes.y >> 28) * 0.25f + 0.125f);
    return Decode<T>::signed_by(entry.x, entry.y, (span.codes.y >> (7 * j)) & 127u, scale);
  }
};

struct IQ2_XS {
  enum { WEIGHT_BITS = 72, SCALE_BITS = 2, CODEBOOK_WORDS = 1024 };
  enum { CODED = 1, JOINS = 1 };
  typedef CodebookSpan Span;

  static METAL_FUNC Span fetch(Planes row, int s) {
    const device uchar* block = row.weight + 72 * (s >> 3);
    Span span;
    span.codes = ((const device uint2*)block)[s & 7];
    span.steps = block[64 + (s & 7)];
    span.scale = fetch_value<Half>(row.scales, s >> 3);
    return span;
  }

  template <typename T>
  static METAL_FUNC Eight<T> decode(
      const thread Span& span, int j, const threadgroup uint4* table) {
    const uint code = (j < 2 ? span.codes.x : span.codes.y) >> (16 * (j & 1));
    const uint2 entry = ((const threadgroup uint2*)table)[code & 511u];
    const float scale = span.scale * (float((span.steps >> (4 * (j / 2))) & 15u) * 0.25f + 0.125f);
    return Decode<T>::signed_by(entry.x, entry.y, (code >> 9) & 127u, scale);
  }
};

struct IQ3_XXS {
  enum { WEIGHT_BITS = 96, SCALE_BITS = 2, CODEBOOK_WORDS = 256 };
  enum { CODED = 1, JOINS = 1 };
  typedef CodebookSpan Span;

  static METAL_FUNC Span fetch(Planes row, int s) {
    const device uchar* block = row.weight + 96 * (s >> 3);
    Span span;
    span.codes = ((const device uint2*)block)[s & 7];
    span.steps = ((const device uint*)(block + 64))[s & 7];
    span.scale = fetch_value<Half>(row.scales, s >> 3);
    return span;
  }

  template <typename T>
  static METAL_FUNC Eight<T> decode(
      const thread Span& span, int j, const threadgroup uint4* table) {
    const threadgroup uint* entries = (const threadgroup uint*)table;
    const uint codes = (j < 2 ? span.codes.x : span.codes.y) >> (16 * (j & 1));
    const float scale = span.scale * (float(span.steps >> 28) * 0.5f + 0.25f);
    return Decode<T>::signed_by(entries[codes & 255u], entries[(codes >> 8) & 255u],
                                (span.steps >> (7 * j)) & 127u, scale);
  }
};

}  // namespace dsv4
