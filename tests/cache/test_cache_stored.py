"""The stored format: an old file still loads, and a damaged one never does."""

import json
import threading
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.models.cache import load_prompt_cache, save_prompt_cache
from small_model import small_model, small_model_41, some_tokens, worst

import dsv4_mlx
from dsv4_mlx import cache as caches
from dsv4_mlx.bench.measure import filled_cache
from dsv4_mlx.cache import history

SAMPLE = Path(__file__).parents[1] / "samples" / "cache-v1.safetensors"
"""`save_prompt_cache` of the `cache` fixture. Never make it again: it stands for users' files."""
ROW = some_tokens(146)


@pytest.fixture
def model(monkeypatch):
    dsv4_mlx.register()
    monkeypatch.setattr(history, "INTERVAL", 128)
    return small_model(round_trips=True, sliding_window=8)


@pytest.fixture
def cache(model):
    cache = model.make_cache()
    model(mx.array([ROW]), cache)
    return cache


@pytest.mark.parametrize("keep", [146, 130, 129, 100])
def test_a_file_of_version_1_still_loads_and_rewinds(model, keep):
    cache = load_prompt_cache(str(SAMPLE))
    assert caches.tokens_of(cache) == ROW
    caches.trim(cache, len(ROW) - keep)
    want = model(mx.array([[*ROW[:keep], 1, 2, 3]]))[:, keep:]
    # Another machine may round a few stored values to the neighbouring FP8 code.
    assert worst(model(mx.array([[1, 2, 3]]), cache), want) < 1e-2


@pytest.mark.parametrize("keep", [146, 131, 100])
def test_a_v41_file_of_version_1_still_loads_and_rewinds(model, keep):
    model = small_model_41(sliding_window=8)
    cache = load_prompt_cache(str(SAMPLE.with_stem("cache-v1-v41")))
    caches.trim(cache, len(ROW) - keep)
    want = model(mx.array([[*ROW[:keep], 1, 2, 3]]))[:, keep:]
    assert worst(model(mx.array([[1, 2, 3]]), cache), want) < 1e-4


def test_version_1_is_what_is_written(cache, tmp_path):
    save_prompt_cache(str(tmp_path / "now.safetensors"), cache)
    now, then = mx.load(str(tmp_path / "now.safetensors")), mx.load(str(SAMPLE))
    assert {k: (a.shape, a.dtype) for k, a in now.items()} == {
        k: (a.shape, a.dtype) for k, a in then.items()
    }
    assert all(mx.array_equal(now[key], then[key]) for key in now if key.endswith("header"))


@pytest.mark.parametrize("count", [0, 1, 140])
def test_a_round_trip_in_bfloat16_changes_no_bit(tmp_path, count):
    model, file = small_model(True, mx.bfloat16), str(tmp_path / "cache.safetensors")
    cache = model.make_cache()
    if count:
        model(mx.array([ROW[:count]]), cache)
    mx.save_safetensors(file, *caches.to_arrays(cache))
    loaded = caches.from_arrays(*mx.load(file, return_metadata=True))
    Path(file).write_bytes(b"")
    for each in (cache, loaded):
        caches.trim(each, 16 * (count > 16))
    assert mx.array_equal(model(mx.array([[1, 2]]), loaded), model(mx.array([[1, 2]]), cache))


def test_an_evaluated_state_lets_another_thread_go_on(model, cache):
    mx.eval([entry.state for entry in cache], model.parameters())
    caches.trim(cache, 17)
    got = []
    thread = threading.Thread(target=lambda: got.append(np.array(model(mx.array([[1]]), cache))))
    thread.start()
    thread.join()
    assert worst(got[0], model(mx.array([[*ROW[:129], 1]]))[:, -1:]) < 1e-2


def test_a_file_holds_no_spare_room():
    model = small_model(round_trips=True)
    cache = filled_cache(model, 100_000)
    for entry in cache:
        entry.reserve(1, 1 << 20)
    live = 100_000 * (4 + sum(entry.layout.bytes_per_token for entry in cache))
    assert live < sum(array.nbytes for array in caches.to_arrays(cache)[0].values()) < 1.05 * live


def header(layer, **changes):
    def change(arrays, _):
        values = json.loads(bytes(arrays[f"{layer}.header"].tolist()))
        for key, value in changes.items():
            (values if key in values else values["histories"][0])[key] = value
        arrays[f"{layer}.header"] = mx.array(list(json.dumps(values).encode()), mx.uint8)

    return change


def array(name, change):
    return lambda arrays, _: arrays.update({name: change(arrays.get(name))})


DAMAGE = {
    "not a cache": lambda _, metadata: metadata.clear(),
    "version 2": lambda _, metadata: metadata.update(version="2"),
    "version 7": header(1, version=7),
    "layers": lambda _, metadata: metadata.update(layers="4"),
    "ratio": header(1, ratio=5),
    "'fp6' is missing or unknown": header(0, rows=["fp6", 128, "float32"]),
    "1099511627776": header(2, window=1 << 40),
    "-1": header(2, offsets=[-1]),
    "different positions": header(2, offsets=[147]),
    "from 130": header(0, floor=0),
    "256": header(0, snapshots=[256]),
    "steering": header(0, alterations=[]),
    "damaged": array("0.header", lambda a: a[:-1]),
    "rows is": array("0.rows", lambda a: a[:, 1:]),
    "open_keys is": array("0.open_keys", lambda a: a.astype(mx.float16)),
    "negative": array("0.tokens_0", lambda a: a - 1),
    "snapshot does not fit": array("0.snapshot_0_128", lambda a: a[4:]),
    "'extra'": array("1.extra", lambda _: mx.zeros(1)),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_damage_is_refused_by_name(model, message):
    arrays, metadata = caches.to_arrays(load_prompt_cache(str(SAMPLE)))
    DAMAGE[message](arrays, metadata)
    with pytest.raises(dsv4_mlx.Error, match=message):
        caches.from_arrays(arrays, metadata)


def test_no_array_may_be_missing(cache):
    arrays, metadata = caches.to_arrays(cache)
    for name in arrays:
        with pytest.raises(dsv4_mlx.Error, match="missing"):
            caches.from_arrays({key: a for key, a in arrays.items() if key != name}, metadata)


def test_a_file_from_another_model_is_refused(model):
    cache = load_prompt_cache(str(SAMPLE))
    with pytest.raises(dsv4_mlx.Error, match="not made for this model"):
        small_model(round_trips=True)(mx.array([[1]]), cache)
    caches.trim(cache, 50)
    with pytest.raises(dsv4_mlx.Error, match="token id 63"):
        small_model(round_trips=True, sliding_window=8, vocab_size=32)(mx.array([[1]]), cache)
