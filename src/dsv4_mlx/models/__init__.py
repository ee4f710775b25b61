"""Whole models."""

from .v4 import Model

__all__ = ["Model"]
