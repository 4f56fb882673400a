"""Notices in training a buffer that changes although probing saw none do so, as in a branch that is seldom taken."""

from torch import Tensor, nn

from stagewise._compat.autograd import version_of
from stagewise._compat.modules import buffers_of, unsaved_buffers_of
from stagewise.config.schema import Spec
from stagewise.messages.control import Control
from stagewise.messages.protocol import Caveat, Failing
from stagewise.model.shard import ModelShard
from stagewise.model.tracing.module_state import same_bytes
from stagewise.pipeline.exchange import Exchange
from stagewise.storage.weights import LOSS

_KEY = "changed buffer"
_COMPARED_BYTES = 1 << 20


class _Seen:
    def __init__(self, owner: nn.Module, attribute: str, buffer: Tensor) -> None:
        self.owner, self.attribute, self.buffer, self.version = owner, attribute, buffer, version_of(buffer)
        is_small = buffer.numel() * buffer.element_size() <= _COMPARED_BYTES
        self.value = buffer.detach().to_dense().clone() if is_small else None

    def has_changed(self) -> bool:
        """Tell whether the buffer has changed. One that takes another shape is a cache, and does not count."""
        now = buffers_of(self.owner).get(self.attribute)
        if now is None or now.shape != self.buffer.shape:
            return False
        is_touched = now is not self.buffer or version_of(now) != self.version
        return is_touched and (self.value is None or not same_bytes(now.to_dense(), self.value.to(now.device)))


class BufferGuard:
    """Gives a caveat when a buffer changes. If the run chose its micro-batches itself, it also saves and stops."""

    def __init__(self, spec: Spec, shard: ModelShard, exchange: Exchange, control: Control) -> None:
        """Note the buffers as they are now, so the weights must be loaded already."""
        self._exchange, self._control = exchange, control
        self._stops = spec.trainer.chooses_microbatches and not spec.trainer.allow_inexact
        self._seen = {
            f"{path}.{name}".lstrip("."): _Seen(owner, name, buffer)
            for layer, built in shard.layers.items()
            if layer != LOSS  # a loss with state is called on whole batches
            for path, owner in built.module.named_modules()
            for name, buffer in buffers_of(owner).items()
            if buffer is not None and name not in unsaved_buffers_of(owner)
        }

    def check(self, step: int) -> None:
        """Report a buffer that has changed. Call this on every worker after each step."""
        if name := next((name for name, seen in self._seen.items() if seen.has_changed()), None):
            self._seen = {}
            self._report(name, step)
        link = self._exchange.link
        for peer in link.settings.peers if self._stops and self._exchange.rank == 0 else ():
            if link.ready(peer, _KEY):
                self._control.stop_requested = link.receive(peer, _KEY)

    def _report(self, name: str, step: int) -> None:
        problem = (
            f"The buffer {name} changed by step {step}, which trying the model did not show. Its layer is called once "
            "for each micro-batch, so from there on results may differ from those of whole batches."
        )
        self._control.send(Caveat(f"{problem} trainer.microbatches=1 matches them."))
        if not self._stops:
            return
        advice = "Resume with trainer.microbatches=1, or with trainer.allow_inexact=true to go on as before."
        self._control.send(Failing(f"The run has saved and stopped, since {name} changes in training. {advice}", None))
        if self._exchange.rank:
            self._exchange.send(0, _KEY, True)
        else:
            self._control.stop_requested = True
