// Decoders of the weight formats in formats/matrix.py. blocks.h adds GGUF's.
//
// A decoder reads a row in spans of 32 values. It provides:
//   WEIGHT_BITS, SCALE_BITS   bits that a span takes in the weight plane, and in each other plane
//   CODEBOOK_WORDS            the size of its lookup table, or 0
//   CODED                     whether its values must be multiplied by Decode's unit()
//   JOINS                     whether a row's scales follow its weights in one plane, if aligned
//   Span, fetch(row, s)       the loads for span s, kept apart from decoding so they can run ahead
//   decode<T>(span, j, table)   chunk j, 0..3, of the span; j is known at compile time

namespace dsv4 {

struct Planes {
  const device uchar* weight;
  const device uchar* scales;
  const device uchar* biases;
};

template <typename W, typename S, typename B>
METAL_FUNC Planes planes_of(
    const device W* weight, const device S* scales, const device B* biases) {
  Planes planes;
  planes.weight = (const device uchar*)weight;
  planes.scales = (const device uchar*)scales;
  planes.biases = (const device uchar*)biases;
  return planes;
}

// Planes that follow each other in one buffer. A row has so many bytes in the first two.
METAL_FUNC Planes planes_in(const device uint* buffer, int rows, int weights, int scales) {
  Planes planes;
  planes.weight = (const device uchar*)buffer;
  planes.scales = planes.weight + size_t(rows) * weights;
  planes.biases = planes.scales + size_t(rows) * scales;
  return planes;
}

// Whether the third plane has one float for each row, and not as many bytes as the second.
template <typename F>
struct RowScaled {
  enum { VALUE = 0 };
};

template <typename F, int COLUMNS>
METAL_FUNC Planes row_in(Planes planes, size_t row) {
  constexpr int WEIGHTS = COLUMNS / 32 * F::WEIGHT_BITS / 8;
  constexpr int SCALES = COLUMNS / 32 * F::SCALE_BITS / 8;
  constexpr bool JOINED = F::JOINS && (WEIGHTS + SCALES) % 16 == 0;
  planes.weight += row * (JOINED ? WEIGHTS + SCALES : WEIGHTS);
  planes.scales = JOINED ? planes.weight + WEIGHTS : planes.scales + row * SCALES;
  planes.biases += row * (RowScaled<F>::VALUE ? 4 : SCALES);
  return planes;
}

// What a sum of products with `F::decode<T>` must be multiplied by.
template <typename F, typename T>
METAL_FUNC float unit_of() {
  return F::CODED ? Decode<T>::unit() : 1.0f;
}

// Copy a decoder's codebook to threadgroup memory. Every thread of the group must call this.
template <typename F, int THREADS>
METAL_FUNC void stage_codebook(const device uint* codebook, threadgroup uint4* table, int tid) {
  if (F::CODEBOOK_WORDS == 0) return;
  for (int i = tid; i < F::CODEBOOK_WORDS / 4; i += THREADS) table[i] = words_of(codebook)[i];
  threadgroup_barrier(mem_flags::mem_threadgroup);
}

template <int COUNT>
METAL_FUNC void fetch_words(const device uchar* bytes, thread uint* out) {
  UNROLL for (int i = 0; i < COUNT / 4; ++i) spread(words_of(bytes)[i], out + 4 * i);
}

// Value i of an array of S.
template <typename S>
METAL_FUNC float fetch_value(const device uchar* bytes, int i) {
  const uint word =
      sizeof(S) == 4 ? ((const device uint*)bytes)[i] : uint(((const device ushort*)bytes)[i]);
  return Values<S>::at(&word, 0);
}

template <typename S>
struct Dense {
  enum { WEIGHT_BITS = 256 * sizeof(S), SCALE_BITS = 0, CODEBOOK_WORDS = 0 };
  enum { CODED = 0, JOINS = 0 };
  struct Span { uint words[8 * sizeof(S)]; };

  static METAL_FUNC Span fetch(Planes row, int s) {
    Span span;
    fetch_words<8 * sizeof(S)>(row.weight + s * 32 * int(sizeof(S)), span.words);
    return span;
  }

  template <typename T>
  static METAL_FUNC Eight<T> decode(const thread Span& span, int j, const threadgroup uint4*) {
    Codes codes = codes_times(1.0f);
    UNROLL for (int i = 0; i < 8; ++i) codes.v[i] = Values<S>::at(span.words, 8 * j + i);
    return Eight<T>::of_codes(codes);
  }
};

template <int BITS>
struct Microscaled {
  enum { WEIGHT_BITS = 32 * BITS, SCALE_BITS = 8, CODEBOOK_WORDS = 0 };
  enum { CODED = BITS == 4, JOINS = 0 };
  struct Span { uint words[BITS]; uint scale; };

  static METAL_FUNC Span fetch(Planes row, int s) {
    Span span;
    fetch_words<BITS>(row.weight + s * 4 * BITS, span.words);
    span.scale = row.scales[s];
    return span;
  }

  template <typename T>
  static METAL_FUNC Eight<T> decode(const thread Span& span, int j, const threadgroup uint4*) {
    if (BITS == 4) return Decode<T>::e2m1(span.words[j], power_of_two(span.scale));
    return Eight<T>::of_codes(
        e4m3_codes(span.words[2 * j % BITS], span.words[(2 * j + 1) % BITS], span.scale));
  }
};

template <int SCALED>
struct Nvfp4 {
  enum { WEIGHT_BITS = 128, SCALE_BITS = 16, CODEBOOK_WORDS = 0 };
  enum { CODED = 1, JOINS = 0 };
  struct Span { uint words[4]; uint steps; float scale; };

  static METAL_FUNC Span fetch(Planes row, int s) {
    Span span;
    fetch_words<4>(row.weight + 16 * s, span.words);
    span.steps = ((const device ushort*)row.scales)[s];
    span.scale = SCALED ? fetch_value<float>(row.biases, 0) : 1.0f;
    return span;
  }

  template <typename T>
  static METAL_FUNC Eight<T> decode(const thread Span& span, int j, const threadgroup uint4*) {
    float steps[4];
    unpack_e4m3(span.steps, steps);
    return Decode<T>::e2m1(span.words[j], steps[j / 2] * (span.scale * e4m3_unit()));
  }
};

template <>
struct RowScaled<Nvfp4<1>> {
  enum { VALUE = 1 };
};

template <int BITS, int GROUP, typename S>
struct Affine {
  enum { WEIGHT_BITS = 32 * BITS, SCALE_BITS = 256 * sizeof(S) / GROUP, CODEBOOK_WORDS = 0 };
  enum { CODED = 0, JOINS = 0 };
  struct Span { uint words[BITS]; float scale; float bias; };

  static METAL_FUNC Span fetch(Planes row, int s) {
    Span span;
    if (BITS % 4 == 0) {
      fetch_words<BITS>(row.weight + s * 4 * BITS, span.words);
    } else if (BITS % 2 == 0) {
      UNROLL for (int i = 0; i < BITS / 2; ++i) {
        const uint2 pair = ((const device uint2*)row.weight)[s * (BITS / 2) + i];
        span.words[2 * i] = pair.x;
        span.words[2 * i + 1] = pair.y;
      }
    } else {
      UNROLL for (int i = 0; i < BITS; ++i) {
        span.words[i] = ((const device uint*)row.weight)[s * BITS + i];
      }
    }
    span.scale = fetch_value<S>(row.scales, s / (GROUP / 32));
    span.bias = fetch_value<S>(row.biases, s / (GROUP / 32));
    return span;
  }

  template <typename T>
  static METAL_FUNC Eight<T> decode(const thread Span& span, int j, const threadgroup uint4*) {
    return Eight<T>::of_codes(integer_codes<BITS>(span.words, j, span.scale, span.bias));
  }
};

}  // namespace dsv4
