// The second half of a Hyper-Connection; see ops/hyper_mix.py.
//
// Two threadgroups serve a token, side by side. The first sums the streams into the sublayer's
// input and applies RMSNorm. The second runs the Sinkhorn iterations that give the mixing matrix.
//
// With a ROUTER, which is the type of its weights, there is one token. Further threadgroups then
// make the input too, and each multiplies it by ROUTER_ROWS of the router's rows.

#include "include/streams.h"

namespace dsv4 {

// A thread's chunks of one token's four streams and of the RMSNorm weight, for `collapse`.
template <typename T, int CHUNKS, int THREADS>
METAL_FUNC void load_streams(
    const device uint4* values, const device float* norm, int tid, thread float* streams,
    thread float* gains) {
  UNROLL for (int n = 0; n < (CHUNKS + THREADS - 1) / THREADS; ++n) {
    const int chunk = metal::min(tid + n * THREADS, CHUNKS - 1);
    UNROLL for (int s = 0; s < 4; ++s) {
      load_chunk<T>(values, s * CHUNKS + chunk, streams + 32 * n + 8 * s);
    }
    load_chunk<float>(words_of(norm), chunk, gains + 8 * n);
  }
}

}  // namespace dsv4

// ---- kernel body ----
constexpr int CHUNKS = WIDTH / 8, SLICES = WIDTH / 128, THREADS = 32 * SIMDS;
constexpr int HELD = (CHUNKS + THREADS - 1) / THREADS;
constexpr bool LAGGED = BLEND > 20;
threadgroup float shares[SIMDS][32];
threadgroup float squares[SIMDS];
#ifdef ROUTER
threadgroup float products[SIMDS * ROUTER_ROWS];
#endif
const int lane = thread_index_in_simdgroup, simd = simdgroup_index_in_threadgroup;
const int tid = thread_index_in_threadgroup;
const size_t token = threadgroup_position_in_grid.x;
const int role = threadgroup_position_in_grid.y;
const bool collapses = role != 1;

// These loads do not depend on the projections, so they start first if registers allow.
const device uint4* mine = dsv4::words_of(values + 4 * token * WIDTH);
float streams[32 * HELD], gains[8 * HELD];
if (collapses && HELD <= EARLY) {
  dsv4::load_streams<T, CHUNKS, THREADS>(mine, norm, tid, streams, gains);
}
const int output = metal::min(lane, OUTPUTS - 1);
const float slope = scale[metal::min(output >> 2, 2)], bias = base[output];

// Lane o ends up with projection o.
float sum = 0.0f;
UNROLL for (int n = 0; n < (SLICES + SIMDS - 1) / SIMDS; ++n) {
  const int slice = simd + n * SIMDS;
  if (slice >= SLICES || lane > OUTPUTS) continue;
  sum += partials[(token * SLICES + slice) * (OUTPUTS + 1) + lane];
}
shares[simd][lane] = sum;
threadgroup_barrier(mem_flags::mem_threadgroup);
sum = 0.0f;
UNROLL for (int s = 0; s < SIMDS; ++s) sum += shares[s][lane];
const float mean = simd_shuffle(sum, ushort(OUTPUTS)) / float(4 * WIDTH);
const float logit = slope * (sum * metal::precise::rsqrt(mean + NORM_EPS)) + bias;
const float gate = dsv4::logistic(logit);

if (collapses) {
  const float share = LAGGED ? EARLIER(BLEND * token + 20 + (lane & 3)) : gate + MIX_EPS;
  float pre[4];
  UNROLL for (int s = 0; s < 4; ++s) pre[s] = simd_shuffle(share, ushort(s));
  if (HELD > EARLY) dsv4::load_streams<T, CHUNKS, THREADS>(mine, norm, tid, streams, gains);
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
  if (lane >= 4 && lane < 8) { KEEP(BLEND * token + lane - 4, 2.0f * gate); }
  if (lane < 16) { KEEP(BLEND * token + 4 + lane, entry); }
  if (LAGGED && lane < 4) { KEEP(BLEND * token + 20 + lane, gate + MIX_EPS); }
}
