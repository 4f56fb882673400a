"""The tables of `action=doctor`."""

from typing import Any

from stagewise.errors import in_bytes
from stagewise.report.terminal import table


def worker_table(workers: list[dict[str, Any]]) -> str:
    keys = ("rank", "host", "address", "interface", "versions", "devices")
    return table(("worker", *keys[1:]), [[worker.get(key, "-") for key in keys] for worker in workers])


def link_table(links: list[dict[str, Any]]) -> str:
    rows = []
    for link in links:
        speed = ["-", "-"]
        if "bytes_per_second" in link:
            speed = [f"{link['round_trip_seconds'] * 1000:.2f} ms", f"{in_bytes(link['bytes_per_second'])}/s"]
        state = f"no: {link['failure']}" if link.get("failure") else "yes"
        rows.append(["{} - {}".format(*link["workers"]), *speed, state])
    return table(("link", "round trip", "bandwidth", "connects"), rows)
