"""The emulator computes what Metal would, and rejects what fails on a Mac."""

import emulator
import mlx.core as mx
import numpy as np
import pytest
from small_kernels import needs_emulator, rejects, run

pytestmark = needs_emulator

FLOATS = [mx.float32, mx.float16, mx.bfloat16]
BARRIER = "threadgroup_barrier(mem_flags::mem_threadgroup);"


@pytest.mark.parametrize("dtype", FLOATS)
def test_scalars_move_between_address_spaces(dtype):
    header = """
    namespace dsv4 {
    constant constexpr int kTwo = 2;
    constant float kTable[2] = {0.0, 0.5};
    struct Scale {
      static constant constexpr float kBy = 3;
      template <typename P> static METAL_FUNC float load(P p, uint i) { return kBy * p[i]; }
    };
    template <typename U> METAL_FUNC void put(device U* p, thread const float& v) { *p = U(v); }
    }"""
    body = f"""
    threadgroup T tile[dsv4::kTwo][32];
    T own = x[i];
    own += x[i];
    tile[i / 32][lane] = x[i];
    tile[i / 32][lane] += own - x[i] * 2;
    {BARRIER}
    float other = i < 64 ? dsv4::Scale::load(tile[1 - i / 32], lane) : -INFINITY;
    dsv4::put(out + i, metal::max(other, 0.0) + dsv4::kTable[i % 2]);
    """
    x = (mx.arange(64) % 37).astype(dtype)
    expected = mx.roll(x, 32) * 3 + mx.arange(64) % 2 * 0.5
    assert run(body, x, header=header, dtype=dtype).tolist() == expected.tolist()


@pytest.mark.parametrize("dtype", FLOATS)
def test_vectors(dtype):
    body = """
    typedef metal::vec<T, 4> Four;
    threadgroup Four tile[16];
    tile[i] = ((const device Four*)x)[i];
    float4 v = float4(tile[i]);
    v += float4(float2(1, 2), tile[i].x, tile[i][1]) * 2;
    uint4 bits;
    bits = as_type<uint4>(v);
    const uchar4 bytes = as_type<uchar4>(0x04030201u);
    v = as_type<float4>(uint4(bits.x, bits[1], bits.z, bits.w)) + float4(bytes);
    ((device Four*)out)[i] = Four(metal::max(v, 0.0f));
    """
    x = np.arange(64.0).reshape(16, 4)
    expected = x + 2 * np.c_[np.tile([1, 2], (16, 1)), x[:, :2]] + [1, 2, 3, 4]
    out = run(body, mx.array(x).astype(dtype), threads=16, size=64, dtype=dtype)
    assert out.tolist() == expected.ravel().tolist()


def test_bfloat_rounds_to_nearest_even():
    x = mx.concatenate([mx.random.normal((60,)), mx.array([257, 259, mx.inf, -0.0])])
    assert mx.array_equal(run("out[i] = T(x[i]);", x, dtype=mx.bfloat16), x.astype(mx.bfloat16))


def test_maths():
    x = np.linspace(0.1, 4, 64, dtype=np.float32)
    cases = {
        "metal::exp(v) + metal::fast::exp2(v)": np.exp(x) + np.exp2(x),
        "metal::precise::log(v) + log1p(v)": np.log(x) + np.log1p(x),
        "metal::sqrt(v) + metal::precise::rsqrt(v)": x**0.5 + x**-0.5,
        "metal::rint(v) + metal::floor(v)": np.rint(x) + np.floor(x),
        "metal::clamp(metal::fma(v, v, 1.0f), 2.0f, 9.0f)": np.clip(x * x + 1, 2, 9),
        "metal::abs(-v) + metal::isnan(v) + metal::popcount(7u)": x + 3,
        "metal::fast::divide(v, 3.0f)": x / 3,
        "metal::min(NAN, v) + sizeof(1.0)": x + 4,
    }
    body = "".join(f"out[{k} * 64 + i] = {case};\n" for k, case in enumerate(cases))
    out = run("float v = x[i];\n" + body, mx.array(x), size=64 * len(cases))
    np.testing.assert_allclose(out, np.concatenate(list(cases.values())), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("dtype", [mx.float32, mx.int32, mx.uint32])
def test_simd_functions(dtype):
    x = np.random.default_rng(0).integers(0 if dtype == mx.uint32 else -99, 99, (2, 32))
    lane = np.arange(32)
    cases = {
        "simd_sum(v)": x.sum(1, keepdims=True),
        "simd_max(v)": x.max(1, keepdims=True),
        "simd_min(v)": x.min(1, keepdims=True),
        "simd_prefix_exclusive_sum(v)": x.cumsum(1) - x,
        "simd_broadcast(v, 3)": x[:, 3:4],
        "simd_shuffle(v, 31 - lane)": x[:, ::-1],
        "simd_shuffle_xor(v, 5)": x[:, lane ^ 5],
        "simd_shuffle_down(v, 2)": x[:, np.where(lane < 30, lane + 2, lane)],
        "simd_shuffle_up(v, 2)": x[:, np.where(lane >= 2, lane - 2, lane)],
    }
    body = "".join(f"out[{k} * 64 + i] = {case};\n" for k, case in enumerate(cases))
    out = run("T v = x[i];\n" + body, mx.array(x, dtype), size=64 * len(cases), dtype=dtype)
    expected = [np.broadcast_to(value, x.shape) for value in cases.values()]
    np.testing.assert_array_equal(out, np.ravel(expected))


MATRIX_PRODUCT = """
const uint quad = lane / 4;
const uint cell = ((quad & 4) + lane / 2 % 4) * 8 + (quad & 2) * 2 + lane % 2 * 2;
metal::simdgroup_matrix<float, 8, 8> m[3], d;
_Pragma("clang loop unroll(full)")
for (int k = 0; k < 3; ++k)
  reinterpret_cast<thread float2&>(m[k].thread_elements()) =
      *(const device float2*)(x + 64 * k + cell);
simdgroup_multiply_accumulate(d, m[0], m[1], m[2]);
*(device float2*)(out + cell) = reinterpret_cast<thread float2&>(d.thread_elements());
"""


def test_matrix_product():
    x = mx.random.normal((3, 8, 8))
    header = "#include <metal_simdgroup>\n#include <metal_simdgroup_matrix>"
    out = run(MATRIX_PRODUCT, x, header=header, threads=32, size=64)
    assert mx.allclose(out.reshape(8, 8), x[0] @ x[1] + x[2], atol=1e-5)


def test_matrix_product_needs_a_whole_simd_group():
    rejects("fewer than 32", MATRIX_PRODUCT, mx.zeros((3, 8, 8)), threads=16, size=64)


def test_edge_threadgroups_are_partial():
    body = "out[i] = simd_sum(1) + 100 * threads_per_threadgroup.x + 1e4 * threadgroups_per_grid.x;"
    assert run(body, threads=104).tolist() == [26432] * 64 + [24032] * 32 + [24008] * 8


def test_three_dimensional_grid():
    body = """
    uint3 p = thread_position_in_grid, g = threadgroup_position_in_grid;
    out[(p.z * 5 + p.y) * 7 + p.x] = 100 * g.z + 10 * g.y + g.x + x;
    """
    (out,) = emulator.metal_kernel("grid", ["x"], ["out"], body)(
        inputs=[1000],
        grid=(7, 5, 3),
        threadgroup=(4, 2, 2),
        output_shapes=[(3, 5, 7)],
        output_dtypes=[mx.int32],
    )
    z, y, x = np.indices((3, 5, 7))
    np.testing.assert_array_equal(out, 1000 + z // 2 * 100 + y // 2 * 10 + x // 4)


def test_shapes_and_strided_inputs():
    x = mx.arange(64.0).reshape(4, 16).T
    out = run("out[i] = x[i] + x_shape[1] + 10 * x_strides[0] + 100 * x_ndim;", x)
    assert out.tolist() == (x.flatten() + 244).tolist()


def test_whole_groups_may_return_early():
    body = f"""
    out[i] = 0;
    if (threadgroup_position_in_grid.x) return;
    {BARRIER}
    if (simdgroup_index_in_threadgroup) return;
    out[i] = simd_sum(1.0f);
    """
    assert run(body, threads=128).tolist() == [32] * 32 + [0] * 96


def test_each_variant_is_listed_once():
    before = len(emulator.sources)
    for size in (1, 6, 8, 9, 6):
        run("out[i] = x[0] + 12345;", mx.zeros(size))
    assert len(emulator.sources) == before + 2


def test_threadgroup_memory_starts_as_nan_in_every_group():
    body = "threadgroup float tile[64];\nout[i] = tile[i % 64]; tile[i % 64] = 1;"
    assert mx.isnan(run(body, threads=128)).all()


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("const device float* p = x; out[i] = p[0];", "cannot initialize"),
        ("out[i] = ((const device float*)x)[0];", "address space"),
    ],
)
def test_small_inputs_are_not_device_memory(body, message):
    run(body, mx.zeros(8))
    for size in (1, 6):
        rejects(message, body, mx.zeros(size))


@pytest.mark.parametrize(
    "body",
    ["out[i] = x[i];", "T v = 0.5f; out[i] = v;", "out[i] = i ? T(x[i]) : -INFINITY;"],
)
def test_float_does_not_convert_to_bfloat(body):
    run(body, dtype=mx.float16)
    rejects("no viable", body, dtype=mx.bfloat16)


@pytest.mark.parametrize(
    ("header", "body", "message"),
    [
        ("", "out[i] = metal::min(i, 3);", "ambiguous"),
        ("", "out[i] = metal::max(x[i], 0);", "ambiguous"),
        ("", "if constexpr (true) out[i] = 0;", r"C\+\+17"),
        ("", "int half = 1;", "does not compile"),
        ("", "out[i] = as_type<ushort>(x[i]);", "same size"),
        ("uint f() { return threads_per_grid.x; }", "out[i] = f();", "undeclared identifier"),
        ("#define COUNT threads_per_grid.x", "out[i] = COUNT;", "undeclared identifier"),
        ("", "out[i] = simd_shuffle_xor(i > 3, 1);", "no bool"),
        ("", "out[i] = simd_shuffle_xor(size_t(i), 1);", "at most 32 bits"),
        ("", "out[i] = simd_sum(size_t(i));", "cannot reduce"),
        ("struct Pair { ushort a, b; };", "simd_shuffle(Pair{}, 0);", "take numbers"),
        ("struct Pair { ushort a, b; };", "as_type<uint>(Pair{});", "only scalars and vectors"),
        ("", "threadgroup float none[0];", "zero size"),
        ("void f() { threadgroup float tile[4]; }", "", "address space"),
        ("struct Limits {};", "", "redefinition"),
        ("float log1p(float v) { return v; }", "", "redefinition"),
        ("constant int RMS_N_READS = 2;", "", "redefinition"),
        ("float rsqrt(float v) { return v; }", "out[i] = rsqrt(x[i]);", "ambiguous"),
        ("constant int filter = 2;", "out[i] = filter;", "ambiguous"),
    ],
)
def test_source_that_metal_refuses(header, body, message):
    rejects(message, body, header=header)


def test_illegal_function_name():
    kernel = emulator.metal_kernel("top-k", ["x"], ["out"], "out[0] = x;")
    with pytest.raises(emulator.Fault, match="illegal function name"):
        kernel(
            inputs=[1.0],
            grid=(1, 1, 1),
            threadgroup=(1, 1, 1),
            output_shapes=[(1,)],
            output_dtypes=[mx.float32],
        )


def test_negative_template_value():
    rejects("illegal function name", "out[i] = N;", template=[("N", -1)])


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("out[i] = x[i + 1];", "out-of-bounds read of 4 bytes at byte 256 of `x`"),
        ("out[i] = x[int(i) - 1];", "out-of-bounds read of 4 bytes at byte -4 of `x`"),
        ("out[i] = x[i - 1];", "out-of-bounds read"),
        ("out[i] = x_shape[1];", "out-of-bounds read .* `x_shape`"),
        ("out[i + 1] = 0;", r"out-of-bounds write .* `out`.*\n  line \d+: out\[i \+ 1\]"),
        ("((device float*)x)[i] = 0;", "`x`, which is an input"),
        ("threadgroup float tile[63];\ntile[i] = 0;", "index out of bounds"),
        ("threadgroup float tile[63];\n*(tile + i) = 0;", "out-of-bounds write .* `tile`"),
        ("float own[4] = {}; out[i] = own[i];", "index out of bounds"),
        ("float2 v = 0; out[i] = v[i];", "index out of bounds"),
        (
            "uint4 v = *(const device uint4*)(x + 2);",
            r"misaligned read of 16 .*\n  line \d+: uint4",
        ),
        ("*(device float2*)(out + 1) = float2(0);", "misaligned write of 8"),
        ("out[i] = 1 / i;", "division by zero"),
        ("out[i] = 1u << i;", "shift by"),
        ("out[i] = int(i) * 0x10000000;", "overflow of a signed"),
        ("out[i] = int(i) + 0x7ffffff0;", "overflow of a signed"),
        ("out[i] = -0x7ffffff0 - int(i);", "overflow of a signed"),
        ("out[i] = (int(i) - 1) % 4;", r"% of a negative number.*\n  line \d+: out"),
        ("out[i] = simd_shuffle(x[i], lane + 1);", "a lane that does not exist"),
        ("out[i] = simd_shuffle_xor(x[i], lane & 1);", "must be the same in every lane"),
        ("out[i] = simd_shuffle_down(x[i], lane & 1);", "must be the same in every lane"),
        ("out[i] = simd_broadcast(x[i], lane);", "must be the same in every lane"),
    ],
)
def test_bad_accesses(body, message):
    rejects(message, body)


def test_a_slice_keeps_its_misalignment():
    body = "float4 v = *(const device float4*)x; out[i] = v.x;"
    x = mx.arange(64.0)
    assert run(body, x[4:])[0] == 4
    rejects("misaligned .* slice", body, x[2:])


@pytest.mark.parametrize(
    ("body", "scope"),
    [
        (f"if (i < 32) {BARRIER}", "threadgroup"),
        (f"if (i < 32) {BARRIER} else {BARRIER}", "threadgroup"),
        (f"if (i == 5) return; {BARRIER}", "SIMD group"),
        ("if (lane < 16) out[i] = simd_sum(x[i]);", "SIMD group"),
        ("for (uint k = 0; k <= lane; ++k) simd_shuffle(k, 0);", "SIMD group"),
        ("out[i] = lane % 2 ? total(1) : total(2);", "SIMD group"),
    ],
)
def test_divergence(body, scope):
    header = "inline float total(float v) { return simd_sum(v); }"
    rejects(f"divergent threads in a {scope}", body, header=header)


@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16, mx.uint8, mx.bool_])
def test_unwritten_output(dtype):
    body = "if (i != x[0]) out[i] = T(255);"
    run(body, mx.array([64]), dtype=dtype)
    rejects(f"`out` is unwritten at byte {9 * dtype.size} ", body, mx.array([9]), dtype=dtype)
    assert run(body, mx.array([9]), dtype=dtype, init_value=1)[9] == 1


def test_threadgroup_memory_limit():
    body = "threadgroup T a[N];\nthreadgroup T b[2][N / 2];\nout[i] = T(0);"
    run(body, template=[("N", 8192)], dtype=mx.bfloat16)
    rejects("65536 bytes of threadgroup memory", body, template=[("N", 8192)])


def test_buffer_limit():
    def launch(body):
        names = [f"x{i}" for i in range(30)]
        emulator.metal_kernel("many", names, ["out"], body)(
            inputs=[mx.zeros(1)] * 30,
            grid=(1, 1, 1),
            threadgroup=(1, 1, 1),
            output_shapes=[(1,)],
            output_dtypes=[mx.float32],
        )

    launch("out[0] = x29[0];")
    with pytest.raises(emulator.Fault, match="32 buffers"):
        launch("out[0] = x29_shape[0];")


def test_thread_limit():
    run("out[i] = 0;", threads=512, group=512)
    rejects("513 threads", "out[i] = 0;", group=513)
