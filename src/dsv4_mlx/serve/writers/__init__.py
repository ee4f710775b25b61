"""A reply in each API's shape, as server-sent events or as one body."""
