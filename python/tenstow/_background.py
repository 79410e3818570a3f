"""The threads of `run_async`."""

import functools
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from tenstow._fork import register_at_fork

if TYPE_CHECKING:
    from concurrent.futures import Executor


@functools.cache
def _threads() -> "Executor":
    from concurrent.futures import ThreadPoolExecutor

    return ThreadPoolExecutor(thread_name_prefix="tenstow-run")


register_at_fork(after_in_child=_threads.cache_clear)


def start(run: Callable[[], list[Any]], callback: Callable[[list[Any], Any, str], object], user_data: Any) -> None:
    """Calls `run` on another thread, and then `callback` with its outputs, or with none and the text of its error."""

    def work() -> None:
        try:
            outputs, error = run(), ""
        except Exception as cause:
            outputs, error = [], str(cause) or type(cause).__name__
        try:
            callback(outputs, user_data, error)
        except Exception as cause:  # Nobody holds the future that would keep it.
            sys.excepthook(type(cause), cause, cause.__traceback__)

    _threads().submit(work)
