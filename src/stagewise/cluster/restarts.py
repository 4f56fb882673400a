"""The one loop that starts work again after a fault."""

from collections.abc import Callable
from typing import TypeVar

from stagewise.errors import Fault, StagewiseError

T = TypeVar("T")


class OutOfRestarts(StagewiseError):
    """A fault came when `trainer.max_restarts` was used up."""


class Restarts:
    def __init__(self, allowed: int, used: int = 0) -> None:
        self.allowed, self.used = allowed, used

    def __str__(self) -> str:
        return f"{self.used} of trainer.max_restarts={self.allowed}"

    def run(
        self,
        attempt: Callable[[], T],
        recover: Callable[[Fault], None],
        is_curable: Callable[[Fault], bool] = lambda _: True,
    ) -> T:
        """Call `attempt` until it ends without a fault, and call `recover` before each new try."""
        while True:
            try:
                return attempt()
            except Fault as fault:
                if not is_curable(fault):
                    raise
                if self.used >= self.allowed:
                    limit = f"\nThe run has used its trainer.max_restarts={self.allowed}." if self.allowed else ""
                    raise OutOfRestarts(f"{fault}{limit}") from None
                self.used += 1
                recover(fault)
