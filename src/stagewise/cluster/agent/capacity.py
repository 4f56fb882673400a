"""Describes this host to the coordinator."""

import hashlib
import os
import re
import socket
from pathlib import Path

from stagewise.common.limits import allowed_cores, allowed_cpus, usable_cores, usable_memory
from stagewise.messages.protocol import HostInfo

_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


def describe_this_host(threads: int | None = None) -> HostInfo:
    """Return this host's name and resources. `threads` is what a scheduler has granted each worker."""
    machine = hashlib.sha256(_BOOT_ID.read_bytes()).hexdigest()[:16] if _BOOT_ID.exists() else ""
    wanted = re.match(r"\s*([1-9]\d{0,3})\b", os.environ.get("OMP_NUM_THREADS", ""))  # it may be a list
    threads = int(wanted[1]) if wanted else threads
    name = socket.gethostname()
    return HostInfo(name, usable_cores(), usable_memory(), threads, machine, allowed_cpus(), allowed_cores())
