"""Whole models. `registry` lists the variants."""

from .base import Model

__all__ = ["Model"]
