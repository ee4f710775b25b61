"""Checkpoint files onto one parameter tree, and back. File formats stop here."""
