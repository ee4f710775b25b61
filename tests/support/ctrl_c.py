"""Ctrl-C at a chosen line, so that a test can try every place where it might land."""

import itertools
import sys


def interrupts(action, files, stop):
    """Runs `action` up to its `stop`th line in `files`. False if it ended before that line."""
    lines = itertools.count()

    def trace(frame, event, _):
        if frame.f_code.co_filename not in files:
            return None
        if event == "line" and next(lines) == stop:
            raise KeyboardInterrupt
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        action()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(before)
    return False
