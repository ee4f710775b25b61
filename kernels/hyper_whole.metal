// Both halves of a Hyper-Connection, for a few tokens; see ops/hyper_mix.py.
//
// Two threadgroups serve a token, and each works out the new streams for itself. The first makes
// the 8 projections for `pre` and `post`, and the sublayer's input. The second makes `comb`'s 16.
//
// With a ROUTER, which is the type of its weights, there is one token. Further threadgroups then
// make the input too, and each multiplies it by ROUTER_ROWS of the router's rows.

#include "include/streams.h"

// ---- kernel body ----
constexpr int CHUNKS = WIDTH / 8, THREADS = 32 * SIMDS, HELD = (CHUNKS + THREADS - 1) / THREADS;
constexpr int ROWS = OUTPUTS < 8 ? OUTPUTS : 8;
constexpr bool LAGGED = BLEND > 20;
threadgroup float shares[SIMDS][OUTPUTS + 1];
threadgroup float squares[SIMDS];
#ifdef ROUTER
threadgroup float products[SIMDS * ROUTER_ROWS];
#endif
const int lane = thread_index_in_simdgroup, simd = simdgroup_index_in_threadgroup;
const int tid = thread_index_in_threadgroup, token = threadgroup_position_in_grid.x;
const int role = threadgroup_position_in_grid.y;
const bool collapses = role != 1;
const int first = collapses ? 0 : ROWS, stop = collapses ? ROWS : OUTPUTS;
const int output = metal::min(metal::max(lane, first), stop - 1);
const float slope = scale[metal::min(output >> 2, 2)], bias = base[output];

float streams[32 * HELD], gains[8 * HELD], total = 0.0f;
UNROLL for (int n = 0; n < HELD; ++n) {
  const bool inside = tid + n * THREADS < CHUNKS;
  const int chunk = metal::min(tid + n * THREADS, CHUNKS - 1), at = 4 * token * CHUNKS + chunk;
  float old[40];
  dsv4::load_chunk<T>(dsv4::words_of(update), token * CHUNKS + chunk, old);
  UNROLL for (int s = 0; s < 4; ++s) {
    dsv4::load_chunk<T>(dsv4::words_of(values), at + s * CHUNKS, old + 8 * (s + 1));
  }
  dsv4::load_chunk<float>(dsv4::words_of(norm), chunk, gains + 8 * n);
  UNROLL for (int s = 0; s < 4; ++s) {
    thread float* v = streams + 32 * n + 8 * s;
    UNROLL for (int i = 0; i < 8; ++i) {
      float sum = 0.0f;
      UNROLL for (int from = 0; from < 5; ++from) {
        sum = metal::fma(earlier[BLEND * token + 4 * from + s], old[8 * from + i], sum);
      }
      // Rounded to T first, so that the projections see the values that are stored.
      v[i] = inside ? float(static_cast<T>(sum)) : 0.0f;
    }
    total += dsv4::sum_of_squares(v);
    if (role == 0 && inside) dsv4::store_chunk<T>((device uint4*)written, at + s * CHUNKS, v);
  }
}
total = simd_sum(total);
if (lane == 0) shares[simd][OUTPUTS] = total;

for (int row = first; row < stop; row += ROWS) {
  float sums[ROWS] = {};
  UNROLL for (int part = 0; part < 4 * HELD; ++part) {
    const int chunk = part % 4 * CHUNKS + metal::min(tid + part / 4 * THREADS, CHUNKS - 1);
    UNROLL for (int r = 0; r < ROWS; ++r) {
      float w[8];
      dsv4::load_chunk<FN>(dsv4::words_of(fn), 4 * (row + r) * CHUNKS + chunk, w);
      UNROLL for (int i = 0; i < 8; ++i) sums[r] = metal::fma(w[i], streams[8 * part + i], sums[r]);
    }
  }
  UNROLL for (int r = 0; r < ROWS; ++r) {
    const float sum = simd_sum(sums[r]);
    if (lane == 0) shares[simd][row + r] = sum;
  }
}
threadgroup_barrier(mem_flags::mem_threadgroup);

// Lane o ends up with projection o, if this threadgroup made it.
float sum = 0.0f, mean = 0.0f;
UNROLL for (int s = 0; s < SIMDS; ++s) {
  sum += shares[s][output];
  mean += shares[s][OUTPUTS] / float(4 * WIDTH);
}
const float logit = slope * (sum * metal::precise::rsqrt(mean + NORM_EPS)) + bias;
const float gate = dsv4::logistic(logit);

if (collapses) {
  if (role == 0 && tid >= 4 && tid < 8) { KEEP(BLEND * token + tid - 4, 2.0f * gate); }
  if (LAGGED && role == 0 && tid < 4) { KEEP(BLEND * token + 20 + tid, gate + MIX_EPS); }
  const float share = LAGGED ? EARLIER(BLEND * token + 20 + (lane & 3)) : gate + MIX_EPS;
  float pre[4];
  UNROLL for (int s = 0; s < 4; ++s) pre[s] = simd_shuffle(share, ushort(s));
  float v[8 * HELD];
  dsv4::collapse<WIDTH, SIMDS, HELD>(streams, gains, pre, NORM_EPS, &squares[0], tid, v);
  if (role == 0) dsv4::store_input<T, WIDTH, SIMDS, HELD>(v, x + token * WIDTH, tid);
#ifdef ROUTER
  if (role > 1) {
    dsv4::router_logits<T, ROUTER, WIDTH, SIMDS, HELD, EXPERTS, ROUTER_ROWS>(
        v, dsv4::words_of(router), (role - 2) * ROUTER_ROWS, &products[0], logits, tid);
  }
#endif
} else if (simd == 0) {
  const float entry = dsv4::sinkhorn(logit, lane, ROUNDS, MIX_EPS);
  if (lane < 16) { KEEP(BLEND * token + 4 + lane, entry); }
}
