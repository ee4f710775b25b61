"""List the published checkpoints that have a short name, and say which suit this machine."""

from __future__ import annotations

import argparse
import json
from typing import Any

from ..checkpoint import memory
from ..checkpoint.catalogue import CATALOGUE, Listed
from ..progress import amount

_WORKING_BYTES = 5e9
"""Left for the cache and for a prompt's scratch memory."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print a JSON list, sizes in bytes")


def run(args: argparse.Namespace) -> None:
    room = memory.capacity()
    rows = [_facts(listed, room.nbytes) for listed in CATALOGUE.values()]
    if args.json:
        print(json.dumps(rows, indent=2))
        return
    print(f"This machine has {amount(room.nbytes)} for a model ({room.what}).\n")
    print(f"{'Name':<13}{'Download':>9}{'Memory':>10}  {'Here':<13}Model")
    for row in rows:
        sizes = f"{amount(row['download_bytes']):>9}{amount(row['weight_bytes']):>10}"
        print(f"{row['name']:<13}{sizes}  {row['suits']:<13}{row['about']}")
    print("\nThey come from the Hugging Face Hub. None of these files has itself been run yet.")
    for row in rows:
        print(f"{row['name']:<13}{row['source']}")
        if row["drafter"]:
            print(f"{'':<13}drafter, {amount(row['drafter_bytes'])}: {row['drafter']}")
    if usable := [row["name"] for row in rows if row["suits"] != "too large"]:
        print(f"\nTo start: dsv4 chat --model {usable[0]}")
    else:
        print(f"\nNone suits this machine. {room.advice}Without --model, commands use a demo.")


def _facts(listed: Listed, room: float) -> dict[str, Any]:
    weights = round(listed.weights * 1e9)
    return {
        "name": listed.name,
        "about": listed.about,
        "source": listed.source,
        "download_bytes": round(listed.download * 1e9),
        "weight_bytes": weights,
        "drafter": listed.drafter,
        "drafter_bytes": round(listed.drafter_download * 1e9),
        "suits": "fits" if weights + _WORKING_BYTES <= room else "too large",
    }
