"""`dsv4 tune`: finds the fastest table of kernel choices for this GPU."""
