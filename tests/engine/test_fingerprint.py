"""Saved sessions are filed under a model's fingerprint, so released digests must never change."""

import pytest

import dsv4_mlx
from dsv4_mlx.engine.fingerprint import Fingerprint


def digest_of(model):
    fingerprint = Fingerprint(model)
    fingerprint.changed()
    return fingerprint.digest()


@pytest.mark.parametrize(
    ("options", "digest"),
    [
        ({"dtype": "float32"}, "95662b3bd3373e8e76d90863020c9bae"),
        ({"dtype": "bfloat16", "round_trips": False}, "a3866a56741fab7c84eda13fd57ebde4"),
    ],
)
def test_the_demo_keeps_its_released_digest(options, digest):
    assert digest_of(dsv4_mlx.load_model(**options)) == digest


def test_v41_keeps_its_released_digests(golden):
    model = dsv4_mlx.load_model(golden("v41-rounding").folder, dtype="float32")
    assert digest_of(model) == "f2f629cd8501a721cabe8330c88d159f"
    model.early_exit = "bounded"
    assert digest_of(model) == "a6bf720b4c8e4375389035ede3671ec5"
