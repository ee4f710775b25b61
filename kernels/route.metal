// The router; see ops/route.py. A threadgroup scores the experts of one token. Then its first SIMD
// group chooses, and lane i ends up with choice i.

namespace dsv4 {

// sqrt(softplus(x)). The quotient makes log a log1p: it corrects for the rounding of 1 + small.
METAL_FUNC float affinity(float x) {
  const float small = metal::precise::exp(-metal::abs(x)), sum = 1.0f + small;
  const float rest = sum == 1.0f ? small : metal::precise::log(sum) * (small / (sum - 1.0f));
  return metal::precise::sqrt(metal::max(x, 0.0f) + rest);
}

}  // namespace dsv4

// ---- kernel body ----
constexpr int HELD = (EXPERTS + 31) / 32;
threadgroup float scores[EXPERTS];
threadgroup uint merits[EXPERTS];
const int lane = thread_index_in_simdgroup;
const size_t token = threadgroup_position_in_grid.x;

for (int expert = thread_index_in_threadgroup; expert < EXPERTS; expert += 32 * SIMDS) {
  const float bias = HASHED ? 0.0f : float(guide[(VARIED ? token * EXPERTS : 0) + expert]);
  scores[expert] = dsv4::affinity(logits[token * EXPERTS + expert]);
  merits[expert] = dsv4::rank_of(scores[expert] + bias);
}
threadgroup_barrier(mem_flags::mem_threadgroup);
if (simdgroup_index_in_threadgroup != 0) return;

int mine = 0;
if (HASHED) {
  const int id = metal::min(metal::max(int(TOKEN_ID), 0), guide_shape[0] - 1);
  if (lane < USED) mine = int(guide[size_t(id) * USED + lane]);
} else {
  uint held[HELD];
  UNROLL for (int n = 0; n < HELD; ++n) {
    held[n] = lane + 32 * n < EXPERTS ? merits[lane + 32 * n] : 0u;
  }
  for (int choice = 0; choice < USED; ++choice) {
    uint best = held[0], first = uint(lane);
    UNROLL for (int n = 1; n < HELD; ++n) {
      first = held[n] > best ? uint(lane + 32 * n) : first;
      best = held[n] > best ? held[n] : best;
    }
    first = simd_min(best == simd_max(best) ? first : uint(EXPERTS - 1));
    UNROLL for (int n = 0; n < HELD; ++n) held[n] = uint(lane + 32 * n) == first ? 0u : held[n];
    if (lane == choice) mine = int(first);
  }
}

const float score = lane < USED ? scores[mine] : 0.0f;
const float total = simd_sum(score);
if (lane < USED) {
  chosen[token * USED + lane] = mine;
  weights[token * USED + lane] = SCALE * score / (total + 1e-20f);
}
