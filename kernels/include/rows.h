// RoPE, quantisation and packing of KV cache rows, as in ops/rope.py and formats/rows.py.
//
// A format's `basis` and `store` are called by every lane of a SIMD group, with consecutive chunks
// in consecutive lanes. Lanes past the end of the row take part but write nothing.
//
// A KV format reads a chunk in two steps, so that its loads can run ahead: `fetch` fills up to
// 2 * sizeof(T) words, and `unpack` makes eight floats of them. Index keys have `load` for both.

namespace dsv4 {

// RoPE on one of the last eight chunks of a row. A `sign` of -1 gives the inverse rotation.
METAL_FUNC void rotate(thread float* v, const device float* cos_sin, int tail_chunk, float sign) {
  float table[8];
  load_chunk<float>(words_of(cos_sin), tail_chunk, table);
  UNROLL for (int i = 0; i < 8; i += 2) {
    const float a = v[i], b = v[i + 1], sine = sign * table[i + 1];
    v[i] = a * table[i] - b * sine;
    v[i + 1] = a * sine + b * table[i];
  }
}

// The largest magnitude in a quantisation block, which LANES lanes hold; at least `least`.
template <int LANES>
METAL_FUNC float run_peak(const thread float* v, float least) {
  float peak = least;
  UNROLL for (int i = 0; i < 8; ++i) peak = metal::max(peak, metal::abs(v[i]));
  UNROLL for (int mask = 1; mask < LANES; mask <<= 1) {
    peak = metal::max(peak, simd_shuffle_xor(peak, ushort(mask)));
  }
  return peak;
}

// The block's scale byte: the least power of two that brings its peak down to `largest`.
template <int LANES>
METAL_FUNC uint run_scale(const thread float* v, float least, float largest) {
  const float peak = run_peak<LANES>(v, least);
  return uint(((as_type<int>(peak) - as_type<int>(largest) + 0x7fffff) >> 23) + 127);
}

// The nearest code, ties to even.
template <int BITS, int MANTISSA, int MIN_EXPONENT>
METAL_FUNC uint encode(float x, uint scale) {
  const float size = metal::abs(x) * power_of_two(254u - scale);
  const int exponent = metal::max((as_type<int>(size) >> 23) - 127, MIN_EXPONENT);
  const int steps = int(metal::rint(size * power_of_two(uint(127 + MANTISSA - exponent))));
  return uint(((exponent - MIN_EXPONENT) << MANTISSA) + steps) | (x < 0.0f ? 1u << (BITS - 1) : 0u);
}

METAL_FUNC void store_e4m3(device uchar* row, int chunk, const thread float* v, uint scale) {
  UNROLL for (int word = 0; word < 2; ++word) {
    uint codes = 0;
    UNROLL for (int i = 0; i < 4; ++i) codes |= encode<8, 3, -6>(v[4 * word + i], scale) << (8 * i);
    ((device uint*)row)[2 * chunk + word] = codes;
  }
}

template <typename T, int W>
struct PlainRows {
  enum { WIDTH = W, BYTES = W * sizeof(T), PLAIN_TAIL = 0 };

  static METAL_FUNC void basis(thread float*, int) {}
  static METAL_FUNC void round_trip(thread float*) {}

  template <bool TAIL>
  static METAL_FUNC void load(const device uchar* row, int chunk, thread float* out) {
    load_chunk<T>(words_of(row), chunk, out);
  }

  template <bool TAIL>
  static METAL_FUNC void fetch(const device uchar* row, int chunk, thread uint* raw) {
    constexpr int COUNT = sizeof(T) / 2;
    UNROLL for (int i = 0; i < COUNT; ++i) spread(words_of(row)[chunk * COUNT + i], raw + 4 * i);
  }

  template <bool TAIL>
  static METAL_FUNC void unpack(const thread uint* raw, thread float* out) {
    UNROLL for (int i = 0; i < 8; ++i) out[i] = Values<T>::at(raw, i);
  }

  static METAL_FUNC void store(device uchar* row, int chunk, const thread float* v) {
    if (chunk < W / 8) store_chunk<T>((device uint4*)row, chunk, v);
  }
};

// Rows are aligned to 8 bytes only, so they move as uint2.
template <typename T, int W>
struct Fp8Rows {
  enum { WIDTH = W, BODY = W - 64, SCALES = BODY + 64 * sizeof(T) };
  enum { BYTES = SCALES + (BODY / 64 + 7) / 8 * 8, PLAIN_TAIL = 1 };

  static METAL_FUNC void basis(thread float*, int) {}

  // TAIL says whether the chunk is one of the last eight, the RoPE channels.
  template <bool TAIL>
  static METAL_FUNC void fetch(const device uchar* row, int chunk, thread uint* raw) {
    const device uint2* pairs = (const device uint2*)row;
    if (TAIL) {
      UNROLL for (int i = 0; i < int(sizeof(T)); ++i) {
        const uint2 pair = pairs[BODY / 8 + (chunk - BODY / 8) * int(sizeof(T)) + i];
        raw[2 * i] = pair.x;
        raw[2 * i + 1] = pair.y;
      }
    } else {
      const uint2 codes = pairs[chunk];
      raw[0] = codes.x;
      raw[1] = codes.y;
      raw[2] = row[SCALES + (chunk >> 3)];
    }
  }

  template <bool TAIL>
  static METAL_FUNC void unpack(const thread uint* raw, thread float* out) {
    if (TAIL) PlainRows<T, W>::template unpack<TAIL>(raw, out);
    else decode_e4m3(raw[0], raw[1], raw[2], out);
  }

  static METAL_FUNC void store(device uchar* row, int chunk, const thread float* v) {
    device uint* words = (device uint*)row;
    const uint scale = run_scale<8>(v, 1e-4f, 448.0f);
    if (chunk < BODY / 8) {
      store_e4m3(row, chunk, v, scale);
      if ((chunk & 7) == 0) row[SCALES + (chunk >> 3)] = uchar(scale);
    } else if (chunk < W / 8) {
      const int tail_chunk = chunk - BODY / 8;
      uint raw[2 * sizeof(T)];
      UNROLL for (int i = 0; i < int(sizeof(T)) / 2; ++i) spread(chunk_word<T>(v, i), raw + 4 * i);
      UNROLL for (int i = 0; i < 2 * int(sizeof(T)); ++i) {
        words[BODY / 4 + tail_chunk * 2 * int(sizeof(T)) + i] = raw[i];
      }
      const int padding = SCALES + BODY / 64 + tail_chunk;
      if (padding < BYTES) row[padding] = 0;
    }
  }
};

template <typename T, int W>
struct WholeFp8Rows {
  enum { WIDTH = W, BYTES = W + (W + 255) / 256 * 8, PLAIN_TAIL = 0 };

  static METAL_FUNC void basis(thread float*, int) {}

  template <bool TAIL>
  static METAL_FUNC void fetch(const device uchar* row, int chunk, thread uint* raw) {
    const uint2 codes = ((const device uint2*)row)[chunk];
    raw[0] = codes.x;
    raw[1] = codes.y;
    raw[2] = row[W + (chunk >> 2)];
  }

  template <bool TAIL>
  static METAL_FUNC void unpack(const thread uint* raw, thread float* out) {
    decode_e4m3(raw[0], raw[1], raw[2], out);
  }

  static METAL_FUNC void store(device uchar* row, int chunk, const thread float* v) {
    const uint scale = run_scale<4>(v, 1e-4f, 448.0f);
    if (chunk < W / 8) store_e4m3(row, chunk, v, scale);
    if ((chunk & 3) == 0) row[W + (chunk >> 2)] = uchar(chunk < W / 8 ? scale : 0u);
  }
};

template <typename T, int W>
struct Fp4Rows {
  enum { WIDTH = W, BYTES = W / 2 + W / 16, PLAIN_TAIL = 0 };

  static METAL_FUNC void basis(thread float*, int) {}

  static METAL_FUNC float scale_of(uint code) {
    float four[4];
    unpack_e4m3(code, four);
    return four[0] * e4m3_unit();
  }

  template <bool TAIL>
  static METAL_FUNC void fetch(const device uchar* row, int chunk, thread uint* raw) {
    raw[0] = ((const device uint*)row)[chunk];
    raw[1] = row[W / 2 + (chunk >> 1)];
  }

  template <bool TAIL>
  static METAL_FUNC void unpack(const thread uint* raw, thread float* out) {
    decode_e2m1(raw[0], scale_of(raw[1]), out);
  }

  static METAL_FUNC void store(device uchar* row, int chunk, const thread float* v) {
    const float wanted = metal::min(run_peak<2>(v, 6.0f / 512.0f) / 6.0f, 448.0f);
    const uint scale = encode<8, 3, -6>(wanted, 127u);
    uint codes = 0;
    UNROLL for (int i = 0; i < 8; ++i) {
      const float scaled = metal::min(metal::max(v[i] / scale_of(scale), -6.0f), 6.0f);
      codes |= encode<4, 1, 0>(scaled, 127u) << (4 * i);
    }
    if (chunk >= W / 8) return;
    ((device uint*)row)[chunk] = codes;
    if ((chunk & 1) == 0) row[W / 2 + (chunk >> 1)] = uchar(scale);
  }
};

// The Hadamard transform of W values: three butterflies inside a lane, then the rest between lanes.
template <int W>
METAL_FUNC void hadamard(thread float* v, int chunk) {
  UNROLL for (int step = 1; step < 8; step <<= 1) {
    UNROLL for (int i = 0; i < 8; ++i) {
      if (i & step) continue;
      const float a = v[i], b = v[i | step];
      v[i] = a + b;
      v[i | step] = a - b;
    }
  }
  UNROLL for (int step = 1; step < W / 8; step <<= 1) {
    UNROLL for (int i = 0; i < 8; ++i) {
      const float other = simd_shuffle_xor(v[i], ushort(step));
      v[i] = (chunk & step) ? other - v[i] : other + v[i];
    }
  }
  scale_chunk(v, 1.0f / metal::precise::sqrt(float(W)));
}

// V4's keys go through a Hadamard transform before they are quantised, and V4.1's do not.
template <typename T, int W, bool HADAMARD>
struct Fp4Keys {
  enum { WIDTH = W, BYTES = W / 2 + W / 32 };

  static METAL_FUNC void basis(thread float* v, int chunk) {
    if (HADAMARD) hadamard<W>(v, chunk);
  }

  static METAL_FUNC uint pack(const thread float* v, thread uint& scale) {
    scale = run_scale<4>(v, 6.0f * power_of_two(1u), 6.0f);
    uint codes = 0;
    UNROLL for (int i = 0; i < 8; ++i) codes |= encode<4, 1, 0>(v[i], scale) << (4 * i);
    return codes;
  }

  static METAL_FUNC void round_trip(thread float* v) {
    uint scale;
    const uint codes = pack(v, scale);
    decode_e2m1(codes, power_of_two(scale), v);
  }

  template <bool TAIL>
  static METAL_FUNC void load(const device uchar* row, int chunk, thread float* out) {
    decode_e2m1(((const device uint*)row)[chunk], power_of_two(row[W / 2 + (chunk >> 2)]), out);
  }

  static METAL_FUNC void store(device uchar* row, int chunk, const thread float* v) {
    uint scale;
    const uint codes = pack(v, scale);
    if (chunk >= W / 8) return;
    ((device uint*)row)[chunk] = codes;
    if ((chunk & 3) == 0) row[W / 2 + (chunk >> 2)] = uchar(scale);
  }
};

// Apply RMSNorm and RoPE to the row that a SIMD group holds, then quantise and store it. Lane l has
// chunks l, l + 32 and so on in `v`, with zeros past the end of the row.
template <typename Rows>
METAL_FUNC void finish_row(
    thread float* v, const device float* norm, const device float* cos_sin, float eps,
    device uchar* row, int lane) {
  constexpr int CHUNKS = Rows::WIDTH / 8, HELD = (CHUNKS + 31) / 32;
  float squares = 0.0f;
  UNROLL for (int n = 0; n < HELD; ++n) squares += sum_of_squares(v + 8 * n);
  const float factor = metal::precise::rsqrt(simd_sum(squares) / float(Rows::WIDTH) + eps);
  UNROLL for (int n = 0; n < HELD; ++n) {
    const int chunk = lane + 32 * n;
    thread float* part = v + 8 * n;
    if (chunk < CHUNKS) {
      float gain[8];
      load_chunk<float>(words_of(norm), chunk, gain);
      UNROLL for (int i = 0; i < 8; ++i) part[i] = part[i] * factor * gain[i];
      if (chunk >= CHUNKS - 8) rotate(part, cos_sin, chunk - (CHUNKS - 8), 1.0f);
    }
    Rows::basis(part, chunk);
    Rows::store(row, chunk, part);
  }
}

// The same for a row of T in memory.
template <typename Rows, typename T>
METAL_FUNC void pack_row(
    const device T* x, const device float* norm, const device float* cos_sin, float eps,
    device uchar* row, int lane) {
  constexpr int CHUNKS = Rows::WIDTH / 8, HELD = (CHUNKS + 31) / 32;
  float v[8 * HELD] = {};
  UNROLL for (int n = 0; n < HELD; ++n) {
    if (lane + 32 * n < CHUNKS) load_chunk<T>(words_of(x), lane + 32 * n, v + 8 * n);
  }
  finish_row<Rows>(v, norm, cos_sin, eps, row, lane);
}

// One chunk of a head of the indexer's queries, rounded as the keys are. Sixteen lanes take a head.
template <typename Keys, typename T>
METAL_FUNC void index_query(
    const device T* head, const device float* cos_sin, int chunk, thread float* v) {
  static_assert(Keys::WIDTH == 128, "a head is 16 chunks");
  load_chunk<T>(words_of(head), chunk, v);
  if (chunk >= 8) rotate(v, cos_sin, chunk - 8, 1.0f);
  Keys::basis(v, chunk);
  Keys::round_trip(v);
}

// The token of this chunk that ring slot `slot` ends up holding; negative if it keeps what it has.
METAL_FUNC int token_for_slot(int slot, int slots, int offset, int length) {
  return length - 1 - (offset + length - 1 - slot + slots) % slots;
}

}  // namespace dsv4
