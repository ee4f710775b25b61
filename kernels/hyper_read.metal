// The second half of a Hyper-Connection; see ops/hyper_mix.py.
//
// Two threadgroups serve a token, side by side. The first collapses the streams and norms the
// result. The second runs Sinkhorn's rounds, with one entry of the 4 x 4 matrix in each lane.

namespace dsv4 {

// `value` over the sum of its row (masks 1 and 2) or its column (masks 4 and 8).
METAL_FUNC float balance(float value, int mask, float eps) {
  float sum = value + simd_shuffle_xor(value, ushort(mask));
  sum += simd_shuffle_xor(sum, ushort(2 * mask));
  return quotient(value, sum + eps);
}

}  // namespace dsv4

// ---- kernel body ----
constexpr int CHUNKS = WIDTH / 8, SLICES = WIDTH / 128, THREADS = 32 * SIMDS;
constexpr int HELD = (CHUNKS + THREADS - 1) / THREADS;
constexpr bool LAGGED = BLEND > 20;
threadgroup float shares[SIMDS][32];
threadgroup float squares[SIMDS];
const int lane = thread_index_in_simdgroup, simd = simdgroup_index_in_threadgroup;
const size_t token = threadgroup_position_in_grid.x;
const bool collapses = threadgroup_position_in_grid.y == 0;

// These loads do not depend on the projections, so they start first.
float streams[HELD][32], gains[HELD][8];
if (collapses) {
  UNROLL for (int n = 0; n < HELD; ++n) {
    const int chunk = metal::min(int(thread_index_in_threadgroup) + n * THREADS, CHUNKS - 1);
    UNROLL for (int s = 0; s < 4; ++s) {
      dsv4::load_chunk<T>(dsv4::words_of(values), (4 * token + s) * CHUNKS + chunk, streams[n] + 8 * s);
    }
    dsv4::load_chunk<float>(dsv4::words_of(norm), chunk, gains[n]);
  }
}
const int output = metal::min(lane, OUTPUTS - 1);
const float slope = scale[metal::min(output >> 2, 2)], bias = base[output];

// Lane o ends up with projection o.
float sum = 0.0f;
UNROLL for (int n = 0; n < (SLICES + SIMDS - 1) / SIMDS; ++n) {
  const int slice = simd + n * SIMDS;
  if (slice < SLICES && lane <= OUTPUTS) sum += partials[(token * SLICES + slice) * (OUTPUTS + 1) + lane];
}
shares[simd][lane] = sum;
threadgroup_barrier(mem_flags::mem_threadgroup);
sum = 0.0f;
UNROLL for (int s = 0; s < SIMDS; ++s) sum += shares[s][lane];
const float mean = simd_shuffle(sum, ushort(OUTPUTS)) / float(4 * WIDTH);
const float logit = slope * (sum * metal::precise::rsqrt(mean + NORM_EPS)) + bias;
const float gate = dsv4::logistic(logit);

if (!collapses) {
  if (simd != 0) return;
  float peak = metal::max(logit, simd_shuffle_xor(logit, 1));
  peak = metal::max(peak, simd_shuffle_xor(peak, 2));
  // Entry e sits in lanes e and e + 16, so that columns are reached by flipping bits.
  float entry = simd_shuffle(metal::precise::exp(logit - peak), ushort(8 + (lane & 15)));
  entry = dsv4::balance(dsv4::balance(entry, 1, 0.0f) + MIX_EPS, 4, MIX_EPS);
  for (int n = 1; n < ROUNDS; ++n) entry = dsv4::balance(dsv4::balance(entry, 1, MIX_EPS), 4, MIX_EPS);
  if (lane >= 4 && lane < 8) { KEEP(BLEND * token + lane - 4, 2.0f * gate); }
  if (lane < 16) { KEEP(BLEND * token + 4 + lane, entry); }
  if (LAGGED && lane < 4) { KEEP(BLEND * token + 20 + lane, gate + MIX_EPS); }
  return;
}

float v[HELD][8] = {}, total = 0.0f;
UNROLL for (int s = 0; s < 4; ++s) {
  const float share =
      LAGGED ? EARLIER(BLEND * token + 20 + s) : simd_shuffle(gate, ushort(s)) + MIX_EPS;
  UNROLL for (int n = 0; n < HELD; ++n) {
    UNROLL for (int i = 0; i < 8; ++i) v[n][i] = metal::fma(share, streams[n][8 * s + i], v[n][i]);
  }
}
UNROLL for (int n = 0; n < HELD; ++n) {
  if (int(thread_index_in_threadgroup) + n * THREADS < CHUNKS) total += dsv4::sum_of_squares(v[n]);
}
total = simd_sum(total);
if (lane == 0) squares[simd] = total;
threadgroup_barrier(mem_flags::mem_threadgroup);
total = 0.0f;
UNROLL for (int s = 0; s < SIMDS; ++s) total += squares[s];
const float factor = metal::precise::rsqrt(total / float(WIDTH) + NORM_EPS);
UNROLL for (int n = 0; n < HELD; ++n) {
  const int chunk = int(thread_index_in_threadgroup) + n * THREADS;
  UNROLL for (int i = 0; i < 8; ++i) v[n][i] = v[n][i] * factor * gains[n][i];
  if (chunk < CHUNKS) dsv4::store_chunk<T>((device uint4*)x, token * CHUNKS + chunk, v[n]);
}
