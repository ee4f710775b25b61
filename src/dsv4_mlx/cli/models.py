"""List the published checkpoints that have a short name, and say which suit this machine."""

from __future__ import annotations

import argparse
import json
from typing import Any

from ..checkpoint import memory
from ..checkpoint.catalogue import CATALOGUE, Listed
from ..progress import amount
from ..streaming.budget import Needs, advice

_WORKING_BYTES = 5e9
"""A resident model that leaves less for its cache and scratch memory has room for short prompts."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print a JSON list, sizes in bytes")


def run(args: argparse.Namespace) -> None:
    room = memory.capacity()
    rows = [_facts(listed, room.nbytes) for listed in CATALOGUE.values()]
    if args.json:
        print(json.dumps(rows, indent=2))
        return
    print(f"This machine has {amount(room.nbytes)} for a model ({room.what}).\n")
    print(f"{'Name':<13}{'Download':>9}{'Memory':>10}  {'Here':<23}Model")
    for row in rows:
        sizes = f"{amount(row['download_bytes']):>9}{amount(row['weight_bytes']):>10}"
        kept = row["expert_cache_bytes"]
        here = f"streams, keeps {kept / 1e9:.0f} GB" if kept else row["suits"]
        print(f"{row['name']:<13}{sizes}  {here:<23}{row['about']}")
    if any(row["suits"] == "streams" for row in rows):
        print("\nOne that streams reads its experts from disk as it goes, which is slower.")
        print("`dsv4 info NAME` estimates its speed.")
    print("\nThey come from the Hugging Face Hub. None of these files has itself been run yet.")
    for row in rows:
        print(f"{row['name']:<13}{row['source']}")
        if row["drafter"]:
            print(f"{'':<13}drafter, {amount(row['drafter_bytes'])}: {row['drafter']}")
    if usable := [row["name"] for row in rows if row["suits"] != "too large"]:
        print(f"\nTo start: dsv4 chat --model {usable[0]}")
    else:
        smallest = Needs.of_listed(next(iter(CATALOGUE.values())))
        print(f"\nThe smallest needs {amount(smallest.least)}. {advice(smallest, room)}")


def _facts(listed: Listed, room: float) -> dict[str, Any]:
    weights, needs, kept = round(listed.weights * 1e9), Needs.of_listed(listed), None
    if needs.fits(room):
        suits = "fits" if weights + _WORKING_BYTES <= room else "barely fits"
    elif needs.runs(room):
        suits, kept = "streams", round(needs.room_for_experts(room))
    else:
        suits = "too large"
    return {
        "name": listed.name,
        "about": listed.about,
        "source": listed.source,
        "download_bytes": round(listed.download * 1e9),
        "weight_bytes": weights,
        "drafter": listed.drafter,
        "drafter_bytes": round(listed.drafter_download * 1e9),
        "suits": suits,
        "expert_cache_bytes": kept,
    }
