// The router; see ops/route.py. One SIMD group serves a token, and lane i ends up with choice i.

namespace dsv4 {

// sqrt(softplus(x)). The quotient restores what rounding 1 + small loses.
METAL_FUNC float affinity(float x) {
  const float small = metal::precise::exp(-metal::abs(x)), sum = 1.0f + small;
  const float rest = sum == 1.0f ? small : metal::precise::log(sum) * (small / (sum - 1.0f));
  return metal::precise::sqrt(metal::max(x, 0.0f) + rest);
}

}  // namespace dsv4

// ---- kernel body ----
constexpr int HELD = (EXPERTS + 31) / 32;
const int lane = thread_index_in_simdgroup;
const size_t token = threadgroup_position_in_grid.x;

int mine = 0;
if (HASHED) {
  const int id = metal::min(metal::max(int(ids[token]), 0), guide_shape[0] - 1);
  if (lane < USED) mine = int(guide[size_t(id) * USED + lane]);
} else {
  float merits[HELD];
  UNROLL for (int n = 0; n < HELD; ++n) {
    const int expert = metal::min(lane + 32 * n, EXPERTS - 1);
    const float merit = dsv4::affinity(logits[token * EXPERTS + expert]) + float(guide[expert]);
    merits[n] = lane + 32 * n < EXPERTS ? merit : -INFINITY;
  }
  for (int choice = 0; choice < USED; ++choice) {
    float best = -INFINITY;
    UNROLL for (int n = 0; n < HELD; ++n) best = metal::max(best, merits[n]);
    best = simd_max(best);
    // The default keeps the choice in range even if the logits are NaN.
    int first = EXPERTS - 1;
    UNROLL for (int n = 0; n < HELD; ++n) {
      if (merits[n] == best) first = metal::min(first, lane + 32 * n);
    }
    first = int(simd_min(uint(first)));
    UNROLL for (int n = 0; n < HELD; ++n) {
      if (lane + 32 * n == first) merits[n] = -INFINITY;
    }
    if (lane == choice) mine = first;
  }
}

const float score = lane < USED ? dsv4::affinity(logits[token * EXPERTS + mine]) : 0.0f;
const float total = simd_sum(score);
if (lane < USED) {
  chosen[token * USED + lane] = mine;
  weights[token * USED + lane] = SCALE * score / (total + 1e-20f);
}
