"""Hooks around `os.fork`."""

import os
from collections.abc import Callable


def register_at_fork(**hooks: Callable[[], object]) -> None:
    """Does what `os.register_at_fork` does. Windows has neither that nor forks."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**hooks)
