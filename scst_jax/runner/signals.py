"""Turning Ctrl-C and SIGTERM into a request to stop and save."""

import signal
import threading
import time
from typing import Any, Self

GRACE_SECONDS = 2.0
"""A repeat within this time is an impatient finger. A later one acts as it usually would."""


class StopRequest(threading.Event):
    """An event that a signal sets, while it is entered in the main thread."""

    received: int | None = None

    def __enter__(self) -> Self:
        main = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGINT, signal.SIGTERM) if main else ()
        self._previous = {number: signal.signal(number, self._handle) for number in numbers}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _handle(self, number: int, _: Any) -> None:
        if self.received is None:
            self.received, self._since = number, time.monotonic()
            self.set()
        elif time.monotonic() - self._since > GRACE_SECONDS:
            self.__exit__()
            signal.raise_signal(number)
