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

// One token's streams, summed with the four `pre` weights and stored after RMSNorm. The whole
// threadgroup calls it. For each of its HELD chunks, a thread has 32 values of the four streams and
// 8 of the RMSNorm weight.
template <typename T, int WIDTH, int SIMDS, int HELD>
METAL_FUNC void collapse(
    const thread float* streams, const thread float* gains, const thread float* pre, float eps,
    threadgroup float* squares, device uint4* out, int tid) {
  float v[8 * HELD] = {}, total = 0.0f;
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
  UNROLL for (int n = 0; n < HELD; ++n) {
    const int chunk = tid + 32 * SIMDS * n;
    if (chunk < WIDTH / 8) store_chunk<T>(out, chunk, v + 8 * n);
  }
}

}  // namespace dsv4
