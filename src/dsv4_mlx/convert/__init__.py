"""Writes a checkpoint as an MLX folder, lossless or with smaller experts, or as a GGUF."""
