// The router's choice for one token; see ops/route.py.

namespace dsv4 {

// sqrt(softplus(x)). The quotient makes log a log1p: it corrects for the rounding of 1 + small.
METAL_FUNC float affinity(float x) {
  const float small = metal::precise::exp(-metal::abs(x)), sum = 1.0f + small;
  const float rest = sum == 1.0f ? small : metal::precise::log(sum) * (small / (sum - 1.0f));
  return metal::precise::sqrt(metal::max(x, 0.0f) + rest);
}

struct Choice {
  int expert;
  float weight;
};

// The whole threadgroup scores the experts. Then its first SIMD group chooses, and lane i of that
// gets choice i. `guide` is this token's bias or, if HASHED, its row of the table.
template <int EXPERTS, int USED, int THREADS, bool HASHED, typename G>
METAL_FUNC Choice choose_experts(
    const device float* logits, const device G* guide, float scale, threadgroup float* scores,
    threadgroup uint* merits, int tid) {
  constexpr int HELD = (EXPERTS + 31) / 32;
  for (int expert = tid; expert < EXPERTS; expert += THREADS) {
    const float bias = HASHED ? 0.0f : float(guide[expert]);
    scores[expert] = affinity(logits[expert]);
    merits[expert] = rank_of(scores[expert] + bias);
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
  Choice mine = {0, 0.0f};
  if (tid >= 32) return mine;

  if (HASHED) {
    if (tid < USED) mine.expert = int(guide[tid]);
  } else {
    uint held[HELD];
    UNROLL for (int n = 0; n < HELD; ++n) {
      held[n] = tid + 32 * n < EXPERTS ? merits[tid + 32 * n] : 0u;
    }
    for (int choice = 0; choice < USED; ++choice) {
      uint best = held[0], first = uint(tid);
      UNROLL for (int n = 1; n < HELD; ++n) {
        first = held[n] > best ? uint(tid + 32 * n) : first;
        best = held[n] > best ? held[n] : best;
      }
      first = simd_min(best == simd_max(best) ? first : uint(EXPERTS - 1));
      UNROLL for (int n = 0; n < HELD; ++n) held[n] = uint(tid + 32 * n) == first ? 0u : held[n];
      if (tid == choice) mine.expert = int(first);
    }
  }
  const float score = tid < USED ? scores[mine.expert] : 0.0f;
  mine.weight = scale * score / (simd_sum(score) + 1e-20f);
  return mine;
}

// Where the table's row for a token id starts.
METAL_FUNC size_t hashed_row(int id, int vocabulary, int used) {
  return size_t(metal::min(metal::max(id, 0), vocabulary - 1)) * used;
}

}  // namespace dsv4
