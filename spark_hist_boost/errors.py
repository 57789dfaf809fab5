"""The two errors that users see."""


class InputError(ValueError):
    """The data, a param or a saved model cannot be used. The message says which, and why."""


class FitError(RuntimeError):
    """A fit on acceptable input could not finish: it was cancelled, or Spark gave up."""
