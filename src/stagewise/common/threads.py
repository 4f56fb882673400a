"""Background threads, which never keep a process from ending."""

import threading
from collections.abc import Callable


def in_a_thread(work: Callable[..., object], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=work, args=arguments, daemon=True)
    thread.start()
    return thread
