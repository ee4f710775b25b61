"""Pure functions on arrays. Each op holds its reference, its kernel launch and an example."""
