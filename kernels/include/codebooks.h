// Decoders of GGUF's IQ formats, whose codebooks are in threadgroup memory. Their blocks and
// codebooks are laid out by formats/codebook_blocks.py. See weights.h first.

#include "include/weights.h"

namespace dsv4 {

// Where seven signs are stored for eight values, a table of signs ends the codebook.
template <typename F, typename T>
METAL_FUNC Eight<T> evenly_signed(
    uint low, uint high, uint signs, const threadgroup uint4* table, float scale) {
  return Decode<T>::evenly_signed(low, high, signs, table + (F::CODEBOOK_WORDS - 256) / 4, scale);
}

// The signs are byte j of `signs`.
template <typename T>
METAL_FUNC Eight<T> freely_signed(uint low, uint high, uint signs, int j, float scale) {
  return Decode<T>::signed_by(low, high, (signs >> (8 * j)) & 127u, signs >> (8 * j + 7), scale);
}

struct CodebookSpan {
  uint2 codes;
  uint steps;
  float scale;
};

struct IQ2_XXS {
  enum { WEIGHT_BITS = 64, SCALE_BITS = 2, CODEBOOK_WORDS = 512 + 256 };
  enum { CODED = 1, JOINS = 1 };
  // The scale stays a half, since converting it would wait for a load that should run ahead.
  struct Span { uint2 codes; uint scale; };

  static METAL_FUNC Span fetch(Planes row, int s) {
    Span span;
    span.codes = ((const device uint2*)row.weight)[s];
    span.scale = ((const device ushort*)row.scales)[s >> 3];
    return span;
  }

  template <typename T>
  static METAL_FUNC Eight<T> decode(
      const thread Span& span, int j, const threadgroup uint4* table) {
    const uint2 entry = ((const threadgroup uint2*)table)[(span.codes.x >> (8 * j)) & 255u];
    const float scale = unpack_halves(span.scale).x * (float(span.codes.y >> 28) * 0.25f + 0.125f);
    return evenly_signed<IQ2_XXS, T>(
        entry.x, entry.y, (span.codes.y >> (7 * j)) & 127u, table, scale);
  }
};

// Whole blocks, as in the file, for a streamed model. They are aligned to only two bytes.
struct UnmovedIQ2_XXS {
  enum { WEIGHT_BITS = 66, SCALE_BITS = 0, CODEBOOK_WORDS = IQ2_XXS::CODEBOOK_WORDS };
  enum { CODED = 1, JOINS = 0 };
  typedef IQ2_XXS::Span Span;

  static METAL_FUNC Span fetch(Planes row, int s) {
    const device ushort* block = (const device ushort*)row.weight + 33 * (s >> 3);
    const device ushort* halves = block + 1 + 4 * (s & 7);
    Span span;
    span.codes.x = uint(halves[0]) | (uint(halves[1]) << 16);
    span.codes.y = uint(halves[2]) | (uint(halves[3]) << 16);
    span.scale = block[0];
    return span;
  }

  template <typename T>
  static METAL_FUNC Eight<T> decode(
      const thread Span& span, int j, const threadgroup uint4* table) {
    return IQ2_XXS::decode<T>(span, j, table);
  }
};

struct IQ2_XS {
  enum { WEIGHT_BITS = 72, SCALE_BITS = 2, CODEBOOK_WORDS = 1024 + 256 };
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
    return evenly_signed<IQ2_XS, T>(entry.x, entry.y, (code >> 9) & 127u, table, scale);
  }
};

struct IQ3_XXS {
  enum { WEIGHT_BITS = 96, SCALE_BITS = 2, CODEBOOK_WORDS = 256 + 256 };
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
    return evenly_signed<IQ3_XXS, T>(entries[codes & 255u], entries[(codes >> 8) & 255u],
                                     (span.steps >> (7 * j)) & 127u, table, scale);
  }
};

struct IQ2_S {
  enum { WEIGHT_BITS = 80, SCALE_BITS = 2, CODEBOOK_WORDS = 2048 };
  enum { CODED = 1, JOINS = 1 };
  // `codes.y` has the signs. The low byte of `steps` has two more bits for each code.
  typedef CodebookSpan Span;

  static METAL_FUNC Span fetch(Planes row, int s) {
    const device uchar* block = row.weight + 80 * (s >> 3);
    Span span;
    span.codes = ((const device uint2*)block)[s & 7];
    span.steps = ((const device ushort*)(block + 64))[s & 7];
    span.scale = fetch_value<Half>(row.scales, s >> 3);
    return span;
  }

  template <typename T>
  static METAL_FUNC Eight<T> decode(
      const thread Span& span, int j, const threadgroup uint4* table) {
    const uint code = ((span.codes.x >> (8 * j)) & 255u) | ((span.steps << (8 - 2 * j)) & 0x300u);
    const uint2 entry = ((const threadgroup uint2*)table)[code];
    const float step = float((span.steps >> (8 + 4 * (j / 2))) & 15u) * 0.25f + 0.125f;
    return freely_signed<T>(entry.x, entry.y, span.codes.y, j, span.scale * step);
  }
};

struct IQ3_S {
  enum { WEIGHT_BITS = 104, SCALE_BITS = 6, CODEBOOK_WORDS = 512 };
  enum { CODED = 1, JOINS = 1 };
  struct Span { uint2 codes; uint ninths; uint signs; float scale; };

  static METAL_FUNC Span fetch(Planes row, int s) {
    const device uchar* block = row.weight + 104 * (s >> 3);
    const device uchar* scales = row.scales + 6 * (s >> 3);
    Span span;
    span.codes = ((const device uint2*)block)[s & 7];
    span.ninths = block[64 + (s & 7)];
    span.signs = ((const device uint*)(block + 72))[s & 7];
    const uint step = (uint(scales[2 + ((s & 7) >> 1)]) >> (4 * (s & 1))) & 15u;
    span.scale = fetch_value<Half>(scales, 0) * float(2u * step + 1u);
    return span;
  }

  template <typename T>
  static METAL_FUNC Eight<T> decode(
      const thread Span& span, int j, const threadgroup uint4* table) {
    const threadgroup uint* entries = (const threadgroup uint*)table;
    const uint codes = (j < 2 ? span.codes.x : span.codes.y) >> (16 * (j & 1));
    const uint first = (codes & 255u) | ((span.ninths << (8 - 2 * j)) & 256u);
    const uint second = ((codes >> 8) & 255u) | ((span.ninths << (7 - 2 * j)) & 256u);
    return freely_signed<T>(entries[first], entries[second], span.signs, j, span.scale);
  }
};

// An IQ1 chunk: -1, 0 or 1, all moved up or `down` by an eighth, times `scale`. The entry's code
// is byte j of `low`, under the lowest three bits of `high`.
template <typename T>
METAL_FUNC Eight<T> ternary(
    const threadgroup uint4* table, uint low, int j, uint high, bool down, float scale) {
  const uint code = ((low >> (8 * j)) & 255u) | ((high << 8) & 0x700u);
  const uint entry = ((const threadgroup uint*)table)[code];
  return Decode<T>::bytes(entry & 0x0f0f0f0fu, (entry >> 4) & 0x0f0f0f0fu, scale,
                          scale * (down ? -1.125f : -0.875f));
}

struct IQ1_S {
  enum { WEIGHT_BITS = 48, SCALE_BITS = 2, CODEBOOK_WORDS = 2048 };
  enum { CODED = 1, JOINS = 1 };
  struct Span { uint low; uint high; float scale; };

  static METAL_FUNC Span fetch(Planes row, int s) {
    const device uchar* block = row.weight + 48 * (s >> 3);
    Span span;
    span.low = ((const device uint*)block)[s & 7];
    span.high = ((const device ushort*)(block + 32))[s & 7];
    span.scale = fetch_value<Half>(row.scales, s >> 3);
    return span;
  }

  template <typename T>
  static METAL_FUNC Eight<T> decode(
      const thread Span& span, int j, const threadgroup uint4* table) {
    const float scale = span.scale * float(((span.high >> 11) & 14u) | 1u);
    return ternary<T>(table, span.low, j, span.high >> (3 * j), span.high >= 0x8000u, scale);
  }
};

struct IQ1_M {
  enum { WEIGHT_BITS = 48, SCALE_BITS = 8, CODEBOOK_WORDS = 2048 };
  enum { CODED = 1, JOINS = 1 };
  struct Span { uint low; uint high; uint steps; float scale; };

  static METAL_FUNC Span fetch(Planes row, int s) {
    const device uchar* block = row.weight + 48 * (s >> 3);
    Span span;
    span.low = ((const device uint*)block)[s & 7];
    span.high = ((const device ushort*)(block + 32))[s & 7];
    // Each of four ushorts has the steps of two spans, under a nibble of the block's scale.
    const uint2 scales = ((const device uint2*)row.scales)[s >> 3];
    const uint nibbles = ((scales.x >> 12) & 0x000f000fu) | ((scales.y >> 4) & 0x0f000f00u);
    span.scale = unpack_halves(nibbles | (nibbles >> 12)).x;
    span.steps = ((s & 4) ? scales.y : scales.x) >> (8 * (s & 2) + 6 * (s & 1));
    return span;
  }

  template <typename T>
  static METAL_FUNC Eight<T> decode(
      const thread Span& span, int j, const threadgroup uint4* table) {
    const float scale = span.scale * float(2u * ((span.steps >> (3 * (j / 2))) & 7u) + 1u);
    const uint high = span.high >> (4 * j);
    return ternary<T>(table, span.low, j, high, (high & 8u) != 0u, scale);
  }
};

// IQ4_NL, and IQ4_XS, whose spans are STEPPED: eight share a scale, times a step of six bits.
template <bool STEPPED>
struct SixteenLevels {
  enum { WEIGHT_BITS = 128, SCALE_BITS = STEPPED ? 8 : 16, CODEBOOK_WORDS = 260 };
  enum { CODED = 1, JOINS = 1 };
  struct Span { uint words[4]; float scale; };

  static METAL_FUNC Span fetch(Planes row, int s) {
    Span span;
    fetch_words<4>(row.weight + 16 * s, span.words);
    if (STEPPED) {
      const uint2 scales = ((const device uint2*)row.scales)[s >> 3];
      const uint step =
          ((scales.y >> (4 * (s & 7))) & 15u) | ((scales.x >> (12 + 2 * (s & 7))) & 48u);
      span.scale = unpack_halves(scales.x).x * (float(step) - 32.0f);
    } else {
      span.scale = fetch_value<Half>(row.scales, s);
    }
    return span;
  }

  template <typename T>
  static METAL_FUNC Eight<T> decode(
      const thread Span& span, int j, const threadgroup uint4* table) {
    return Decode<T>::levels(span.words[j], table, span.scale);
  }
};

typedef SixteenLevels<false> IQ4_NL;
typedef SixteenLevels<true> IQ4_XS;

}  // namespace dsv4
