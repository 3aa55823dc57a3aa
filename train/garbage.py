"""Python's garbage collector, in a process that is ours alone. This module imports no JAX, so it can come first."""

import gc

THRESHOLDS = (2000, 10, 100)  # Python's own are 700 or 2,000, then 10 and 10


def collect_rarely() -> None:
    """Importing and tracing make many objects that all stay alive, and each full collection would visit them again.

    Young cycles are still collected soon, since one may hold an array.
    """
    gc.set_threshold(*THRESHOLDS)
