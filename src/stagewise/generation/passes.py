"""Each worker's part in generating: its stages run with its KV cache, and the last one samples the next tokens."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from stagewise.common.tree import describe
from stagewise.devices.allocator import release_freed_memory
from stagewise.devices.threads import ThreadGovernor
from stagewise.errors import StagewiseError
from stagewise.generation.sampler import Sampler
from stagewise.huggingface.head import Head
from stagewise.huggingface.kv_cache import KVCache
from stagewise.kernels.decode import decoding, is_decoding
from stagewise.kernels.fused import route_norms
from stagewise.pipeline.commands import Command
from stagewise.pipeline.pipeline import Pipeline

_LARGE = 1 << 16  # entries of a weight; a model with none that large would not repay compiling the kernel


class GenerationPasses:
    """Carries out GENERATE commands.

    Their instructions are a pair. The first is the place of the last token, for a model with no cache. The second lists
    each answer's slot, with the arguments of its `Sampler` if it is new.
    """

    def __init__(self, pipeline: Pipeline, builder: Any, leave_training: Callable[[], None]) -> None:
        self.pipeline, self.builder, self._leave_training = pipeline, builder, leave_training
        self._head = Head(builder.model) if builder.resolved.packed else None
        self._cache, self._samplers = KVCache(), dict[int, Sampler]()
        self._compiles = pipeline.spec.trainer.compile and pipeline.spec.action_traits.generates
        self._threads = None if pipeline.spec.trainer.threads else ThreadGovernor()

    def free_cache(self, _: Command) -> None:
        self._cache, self._samplers = KVCache(), {}
        release_freed_memory()
        if self._threads:
            self._threads.restore()

    def begin(self, command: Command) -> Callable[[], None]:
        """Run the first stage if it is here. Return the function that does the rest, and sends worker 0 the tokens."""
        self._leave_training()
        with self._generating():
            take_outputs = self.pipeline.begin_forward(command)

        def finish() -> None:
            with self._generating():
                for output in take_outputs():
                    place, slots = command.instructions
                    tokens = self._choose(self._logits(output, place), slots)
                    self.pipeline.exchange.send(0, f"{command.label}/tokens", tokens)

        return finish

    @contextlib.contextmanager
    def _generating(self) -> Iterator[None]:
        """Wrap a part of a pass: with the cache and the decode kernel, and with no gradients."""
        spec = self.pipeline.spec
        # Inference mode makes small operations cheaper. But training could not use a tensor that a layer keeps from it,
        # nor could the thread that copies from a device fill one.
        is_on_cpu = all(device.type == "cpu" for device in self.pipeline.devices)
        is_inference = spec.action_traits.generates and self._head and is_on_cpu and not spec.trainer.compile
        exchange, uses_kernel = self.pipeline.exchange, self._uses_kernel
        began = time.perf_counter() - exchange.seconds_waited
        with (
            torch.inference_mode() if is_inference else torch.no_grad(),
            # Compiling every layer again for these shapes would cost a training run more than it saves.
            torch.compiler.set_stance("force_eager")
            if spec.trainer.compile and not self._compiles
            else contextlib.nullcontext(),
            self._cache.in_use(),
            decoding(uses_kernel),
        ):
            yield
        if self._threads:
            self._threads.adapt(time.perf_counter() - exchange.seconds_waited - began)

    @functools.cached_property
    def _uses_kernel(self) -> bool:
        """Whether to use the decode kernel. That is decided at the first pass, when the weights are loaded."""
        trainer, shard = self.pipeline.spec.trainer, self.pipeline.shard
        is_large = any(weight.is_cpu and weight.numel() >= _LARGE for weight in shard.parameters.values())
        if not (self._head and is_large) or trainer.kernels == "default" or self._compiles:
            return False
        with torch.no_grad(), decoding():
            for built in shard.layers.values() if is_decoding() else ():
                route_norms(built.module)
            return is_decoding()

    def _logits(self, output: Any, place: int) -> Tensor:
        output = self.builder.restore_output(output)
        if self._head:
            with self.pipeline.precision():
                return self._head.logits(output)
        logits = getattr(output, "logits", output)
        if not (isinstance(logits, Tensor) and logits.dim() == 3):
            raise StagewiseError(
                f"Generating needs logits for each token, but the model gave {describe(output)}. Name them with "
                "model.output, or use action=predict."
            )
        return logits[:, place].float()

    def _choose(self, logits: Tensor, slots: list[tuple[int, dict[str, Any] | None]]) -> list[int]:
        self._samplers |= {slot: Sampler(**arguments) for slot, arguments in slots if arguments}
        samplers = [self._samplers[slot] for slot, _ in slots]
        if all(sampler.is_greedy for sampler in samplers):  # so the logits need not leave their device
            return logits.argmax(1).tolist()
        return [sampler.choose(row) for sampler, row in zip(samplers, logits.cpu(), strict=True)]
