"""The HTTP server behind `dsv4 serve`. It needs the `serve` extra."""
