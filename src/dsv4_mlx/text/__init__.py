"""Text in and out of a model."""
