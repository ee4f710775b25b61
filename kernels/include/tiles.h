// Ways to fill the operands of a tile product. The preludes define the product itself.

namespace dsv4 {

template <typename T>
METAL_FUNC Left<T> make_left(const thread float* upper, const thread float* lower) {
  return {Eight<T>::of(upper), Eight<T>::of(lower)};
}

// Column n of the Right is the four chunks that start at chunk `first + n * stride` of `words`.
template <typename T, typename P>
METAL_FUNC Right<T> load_right(P words, int first, int stride, uint lane) {
  Eight<T> columns[RIGHT_COLUMNS];
  UNROLL for (int n = 0; n < RIGHT_COLUMNS; ++n) {
    columns[n] =
        Eight<T>::load(words, first + (right_column(lane) + n) * stride + right_chunk(lane));
  }
  return make_right(columns, lane);
}

}  // namespace dsv4
