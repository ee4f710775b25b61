// What follows the projections of a Hyper-Connection; see ops/hyper_mix.py.

namespace dsv4 {

// `value` over the sum of its row (masks 1 and 2) or its column (masks 4 and 8).
METAL_FUNC float balance(float value, int mask, float eps) {
  float sum = value + simd_shuffle_xor(value, ushort(mask));
  sum += simd_shuffle_xor(sum, ushort(2 * mask));
  return quotient(value, sum + eps);
}

// Entry `lane % 16` of the 4 x 4 `comb`, from the logits in lanes 8 to 23. Every lane calls it.
METAL_FUNC float sinkhorn(float logit, int lane, int rounds, float eps) {
  float peak = metal::max(logit, simd_shuffle_xor(logit, 1));
  peak = metal::max(peak, simd_shuffle_xor(peak, 2));
  float entry = simd_shuffle(metal::precise::exp(logit - peak), ushort(8 + (lane & 15)));
  entry = balance(balance(entry, 1, 0.0f) + eps, 4, eps);
  for (int n = 1; n < rounds; ++n) entry = balance(balance(entry, 1, eps), 4, eps);
  return entry;
}

// One token's streams, summed with the four `pre` weights, after RMSNorm. The whole threadgroup
// calls it. For each of its HELD chunks, a thread has 32 values of the four streams and 8 of the
// RMSNorm weight, and gets 8 in `v`.
template <int WIDTH, int SIMDS, int HELD>
METAL_FUNC void collapse(
    const thread float* streams, const thread float* gains, const thread float* pre, float eps,
    threadgroup float* squares, int tid, thread float* v) {
  float total = 0.0f;
  UNROLL for (int i = 0; i < 8 * HELD; ++i) v[i] = 0.0f;
  UNROLL for (int s = 0; s < 4; ++s) {
    UNROLL for (int i = 0; i < 8 * HELD; ++i) {
      v[i] = metal::fma(pre[s], streams[32 * (i / 8) + 8 * s + i % 8], v[i]);
    }
  }
  UNROLL for (int n = 0; n < HELD; ++n) {
    if (tid + 32 * SIMDS * n < WIDTH / 8) total += sum_of_squares(v + 8 * n);
  }
  total = simd_sum(total);
  if ((tid & 31) == 0) squares[tid >> 5] = total;
  threadgroup_barrier(mem_flags::mem_threadgroup);
  total = 0.0f;
  UNROLL for (int s = 0; s < SIMDS; ++s) total += squares[s];
  const float factor = metal::precise::rsqrt(total / float(WIDTH) + eps);
  UNROLL for (int i = 0; i < 8 * HELD; ++i) v[i] = v[i] * factor * gains[i];
}

template <typename T, int WIDTH, int SIMDS, int HELD>
METAL_FUNC void store_input(const thread float* v, device T* out, int tid) {
  UNROLL for (int n = 0; n < HELD; ++n) {
    const int chunk = tid + 32 * SIMDS * n;
    if (chunk < WIDTH / 8) store_chunk<T>((device uint4*)out, chunk, v + 8 * n);
  }
}

// The router's logits for ROWS experts from `first` on, from what `collapse` gave. The whole
// threadgroup calls it. `shares` has room for SIMDS * ROWS sums.
template <typename T, typename G, int WIDTH, int SIMDS, int HELD, int EXPERTS, int ROWS>
METAL_FUNC void router_logits(
    const thread float* v, const device uint4* router, int first, threadgroup float* shares,
    device float* logits, int tid) {
  float sums[ROWS] = {};
  UNROLL for (int n = 0; n < HELD; ++n) {
    const int chunk = tid + 32 * SIMDS * n;
    if (chunk >= WIDTH / 8) continue;
    UNROLL for (int r = 0; r < ROWS; ++r) {
      float w[8];
      load_chunk<G>(router, metal::min(first + r, EXPERTS - 1) * (WIDTH / 8) + chunk, w);
      // Rounded to T first, so that the router sees the input that is stored.
      UNROLL for (int i = 0; i < 8; ++i) {
        sums[r] = metal::fma(w[i], float(static_cast<T>(v[8 * n + i])), sums[r]);
      }
    }
  }
  UNROLL for (int r = 0; r < ROWS; ++r) {
    const float sum = simd_sum(sums[r]);
    if ((tid & 31) == 0) shares[(tid >> 5) * ROWS + r] = sum;
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
  if (tid >= ROWS || first + tid >= EXPERTS) return;
  float total = 0.0f;
  UNROLL for (int s = 0; s < SIMDS; ++s) total += shares[s * ROWS + tid];
  logits[first + tid] = total;
}

}  // namespace dsv4
