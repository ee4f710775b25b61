"""The errors and warnings that users meet."""


class Error(Exception):
    """Base of every error that a user can cause. Its message names the cause and a next step."""


class FallbackWarning(RuntimeWarning):
    """A kernel could not be used, so its plain-MLX reference runs in its place."""


class CacheWarning(RuntimeWarning):
    """A cache could not be read from disk or written to it. Generation goes on without it."""


class Interrupted(Exception):
    """Ctrl-C was pressed, and the work under way has reached a point at which it can stop."""
