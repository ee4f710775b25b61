"""Threads that share memory need a barrier between them, with flags that cover that memory."""

import emulator
import mlx.core as mx
import pytest
from small_kernels import needs_emulator, rejects, run

pytestmark = needs_emulator

FLAGS = ["mem_none", "mem_device", "mem_threadgroup"]
# Each thread stores a value, and then reads that of thread `i ^ x[0]`.
EXCHANGES = {
    "mem_threadgroup": "threadgroup float tile[64];\ntile[i] = i;\n%s\nout[i] = tile[i ^ x[0]];",
    "mem_device": "out[64 + i] = i;\n%s\nout[i] = out[64 + (i ^ x[0])];",
}


def barrier(*flags, scope="threadgroup"):
    return f"{scope}_barrier({' | '.join(f'mem_flags::{flag}' for flag in flags)});"


def exchange(needed, between, mask):
    body = EXCHANGES[needed] % between
    out = run(body, mx.array([mask]), size=128 if needed == "mem_device" else 64)
    assert out[:64].tolist() == [i ^ mask for i in range(64)]


def races(needed, between, mask):
    with pytest.raises(emulator.Fault, match=rf"race: .*no ({needed} )?barrier.*\n  line \d+"):
        exchange(needed, between, mask)


@pytest.mark.parametrize("given", FLAGS)
@pytest.mark.parametrize("needed", EXCHANGES)
def test_a_barrier_orders_only_the_memory_that_its_flags_name(needed, given):
    exchange(needed, barrier(given), 0)
    for mask in (1, 32):
        if given == needed:
            exchange(needed, barrier(given), mask)
        else:
            with pytest.raises(emulator.Fault, match=f"no {needed} barrier since thread"):
                exchange(needed, barrier(given), mask)


@pytest.mark.parametrize("needed", EXCHANGES)
def test_flags_combine(needed):
    exchange(needed, barrier("mem_device", "mem_threadgroup"), 33)


@pytest.mark.parametrize("needed", EXCHANGES)
def test_a_simd_group_barrier_orders_only_its_own_lanes(needed):
    exchange(needed, barrier(needed, scope="simdgroup"), 1)
    races(needed, barrier(needed, scope="simdgroup"), 32)
    races(needed, barrier("mem_none", scope="simdgroup"), 1)


@pytest.mark.parametrize("between", ["", "simd_sum(1);"])
@pytest.mark.parametrize("needed", EXCHANGES)
def test_a_missing_barrier_is_noticed_in_any_order_of_threads(needed, between):
    for mask in (1, 31, 32, 63) * 4:
        races(needed, between, mask)


def test_one_writer_and_one_reader_in_different_simd_groups():
    body = "threadgroup float cell[1];\nif (i == 3) cell[0] = 1;\nout[i] = i == 40 ? cell[0] : 0;"
    for _ in range(16):
        rejects("race: .* `cell`", body)


def test_memory_is_not_reused_before_a_second_barrier():
    simd_barrier = barrier("mem_threadgroup", scope="simdgroup")
    body = f"""
    threadgroup float tile[64];
    tile[i] = i;
    {barrier("mem_threadgroup")}
    out[i] = tile[lane];
    %s
    if (i < 32) tile[i] = 0;
    """
    for _ in range(8):
        rejects("race: .* of `tile`", body % simd_barrier)
    assert run(body % barrier("mem_none")).tolist() == [i % 32 for i in range(64)]


def test_a_wide_read_races_with_a_write_to_any_of_its_bytes():
    body = f"""
    threadgroup uint4 words[2];
    if (i == 0) ((threadgroup uchar*)words)[x[0]] = 1;
    {barrier("mem_none")}
    const uint4 first = words[0];
    out[i] = 0;
    """
    run(body, mx.array([16]))
    rejects("no mem_threadgroup barrier since thread 0", body, mx.array([15]))


def test_no_barrier_orders_threadgroups():
    body = f"out[128 + i] = i;\n{barrier('mem_device')}\nout[i] = out[128 + (i ^ 64)];"
    rejects("which another threadgroup wrote", body, threads=128, size=256)
