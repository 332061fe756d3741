"""Python's garbage collector. Every command imports this first, so it must be quick to import."""

import gc


def collect_garbage_seldom() -> None:
    """Modules and batches are many objects without cycles, so frequent collection is wasted."""
    gc.freeze()
    gc.set_threshold(50_000)
