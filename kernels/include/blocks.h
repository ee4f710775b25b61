// Decoders of GGUF's block formats, as formats/blocks.py lays them out. See weights.h first.
// Including this file brings in every decoder.

#include "include/codebooks.h"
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

// Whole blocks, as in the file, for a streamed model. They are aligned to only four bytes.
struct UnmovedQ2_K {
  enum { WEIGHT_BITS = 84, SCALE_BITS = 0, CODEBOOK_WORDS = 0 };
  enum { CODED = 1, JOINS = 0 };
  typedef Q2_K::Span Span;

  static METAL_FUNC Span fetch(Planes row, int s) {
    const device uint* block = (const device uint*)row.weight + 21 * (s >> 3);
    Span span;
    UNROLL for (int i = 0; i < 8; ++i) span.words[i] = block[4 + 2 * (s & 4) + i];
    span.steps = ((const device ushort*)block)[s & 7];
    span.scales = block[20];
    span.shift = 2 * (s & 3);
    return span;
  }

  template <typename T>
  static METAL_FUNC Eight<T> decode(
      const thread Span& span, int j, const threadgroup uint4* table) {
    return Q2_K::decode<T>(span, j, table);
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

struct Q3_K {
  enum { WEIGHT_BITS = 96, SCALE_BITS = 14, CODEBOOK_WORDS = 0 };
  enum { CODED = 1, JOINS = 1 };
  struct Span { uint2 low; uint high; uint steps; float scale; };

  static METAL_FUNC Span fetch(Planes row, int s) {
    const device uchar* block = row.weight + 96 * (s >> 3);
    const device uchar* scales = row.scales + 14 * (s >> 3);
    Span span;
    span.low = ((const device uint2*)block)[s & 7];
    span.high = ((const device uint*)(block + 64))[s & 7];
    span.scale = fetch_value<Half>(scales, 0);
    const uint low = ((const device ushort*)scales)[1 + (s & 3)];
    const uint high = ((const device ushort*)scales)[5 + (s & 1)];
    span.steps = ((low >> (s & 4)) & 0x0f0fu) | (((high >> (s & 6)) & 0x0303u) << 4);
    return span;
  }

  template <typename T>
  static METAL_FUNC Eight<T> decode(const thread Span& span, int j, const threadgroup uint4*) {
    const float scale = span.scale * (float((span.steps >> (8 * (j / 2))) & 63u) - 32.0f);
    uint codes[2];
    UNROLL for (int i = 0; i < 2; ++i) {
      codes[i] = ((j < 2 ? span.low.x : span.low.y) >> (2 * ((2 * j + i) % 4))) & 0x03030303u;
      codes[i] |= ((span.high >> (2 * j + i)) & 0x01010101u) << 2;
    }
    return Decode<T>::bytes(codes[0], codes[1], scale, -4.0f * scale);
  }
};

// Q4_0 and Q5_0, which are centred on zero, and Q4_1 and Q5_1, which store a MINIMUM. A block is
// one span. Its fifth bits follow its scales.
template <int BITS, bool MINIMUM>
struct SpanBlocks {
  enum { WEIGHT_BITS = 128, SCALE_BITS = (MINIMUM ? 32 : 16) + 32 * (BITS - 4) };
  enum { CODEBOOK_WORDS = 0, CODED = 1, JOINS = 1 };
  struct Span { uint words[4]; uint scales; uint high; };

  static METAL_FUNC Span fetch(Planes row, int s) {
    Span span;
    fetch_words<4>(row.weight + 16 * s, span.words);
    if (MINIMUM && BITS == 5) {
      const uint2 both = ((const device uint2*)row.scales)[s];
      span.scales = both.x;
      span.high = both.y;
    } else if (MINIMUM) {
      span.scales = ((const device uint*)row.scales)[s];
      span.high = 0u;
    } else {
      const device ushort* halves = (const device ushort*)row.scales + s * (SCALE_BITS / 16);
      span.scales = halves[0];
      span.high = BITS == 5 ? uint(halves[1]) | (uint(halves[2]) << 16) : 0u;
    }
    return span;
  }

  template <typename T>
  static METAL_FUNC Eight<T> decode(const thread Span& span, int j, const threadgroup uint4*) {
    const float2 d = unpack_halves(span.scales);
    uint codes[2];
    UNROLL for (int i = 0; i < 2; ++i) {
      codes[i] = (span.words[(2 * j + i) % 4] >> (4 * (j / 2))) & 0x0f0f0f0fu;
      codes[i] |= ((span.high >> (2 * j + i)) & 0x01010101u) << 4;
    }
    return Decode<T>::bytes(codes[0], codes[1], d.x, MINIMUM ? d.y : -float(1 << (BITS - 1)) * d.x);
  }
};

typedef SpanBlocks<4, false> Q4_0;
typedef SpanBlocks<4, true> Q4_1;
typedef SpanBlocks<5, false> Q5_0;
typedef SpanBlocks<5, true> Q5_1;

}  // namespace dsv4
