"""Probes the loss: which outputs it depends on, and whether it is a plain mean or sum."""

import contextlib
from typing import Any, cast

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from stagewise._compat.dispatch import TorchDispatchMode, base_of, named_arguments
from stagewise.common.seeding import python_random_state, reseed
from stagewise.common.tree import map_tensors, tensors_in
from stagewise.data.counters import SAMPLES
from stagewise.data.layout import Layout, nodes_of
from stagewise.data.microbatches import join
from stagewise.errors import StagewiseError
from stagewise.inspection.probe.model import ModelFindings
from stagewise.inspection.probe.relations import is_alike, leaves, relate, settle_means
from stagewise.inspection.probe.trial import Three, Trial
from stagewise.model.loss import Loss, Terms
from stagewise.model.no_randomness import NoRandomness
from stagewise.model.tracing.module_state import BufferWatch, attributes, differing

_CROSS_ENTROPIES = ("nll_loss_forward", "nll_loss2d_forward")
_LINEAR = {"add", "sub", "rsub", "neg", "sum", "mean", "clone", "detach", "_to_copy", "stack", "cat"}
_CHOOSING = {"_local_scalar_dense", "nonzero", "masked_select", "sort", "topk", "kthvalue", "median", "is_nonzero"}
_MASKING = {"eq", "ne", "lt", "le", "gt", "ge", "where", "masked_fill", "index_put"}


class LossProbe:
    def __init__(self, loss: Loss, found: ModelFindings) -> None:
        self._loss, self._found = loss, found
        leaf = WeakTensorKeyDictionary()
        # Fresh leaves, whose gradients show what the loss depends on.
        self._outputs = map_tensors(
            lambda old: leaf.setdefault(old, old.detach().requires_grad_(old.is_floating_point())), found.outputs
        )

    def _call(self, which: int, trial: Trial) -> Terms:
        reseed("probe")
        return self._loss(map_tensors(Tensor.clone, self._outputs[which]), trial.side(1)[which])

    def uses(self, part: Any) -> bool:
        """Tell whether the loss depends on this part of the model's output."""
        part_leaves = [
            leaf
            for old, leaf in zip(*map(tensors_in, (self._found.outputs[2], self._outputs[2])), strict=True)
            if any(old is tensor for tensor in tensors_in(part))
        ]
        with torch.enable_grad(), NoRandomness():
            value = self._call(2, self._found.trial)["loss"]
            if not part_leaves or not all(tensor.requires_grad for tensor in part_leaves):
                return True
            gradients = torch.autograd.grad(value, part_leaves, allow_unused=True) if value.requires_grad else [None]
            if any(gradient is not None for gradient in gradients):
                return True
            for tensor in part_leaves:  # it may use the part with no gradient
                tensor.data = tensor.data * 2 + 1
            try:
                return not is_alike(self._call(2, self._found.trial)["loss"], value)
            finally:
                for tensor in part_leaves:
                    tensor.data = (tensor.data - 1) / 2

    def holds_as_declared(self) -> bool:
        """Tell whether the loss really is the mean or the sum that it is declared to be."""
        loss, trial = self._loss, self._found.trial
        trials = [trial]
        buffers = BufferWatch(loss.layer.module)
        with NoRandomness(), _Structure(self._outputs) as structure:
            self._call(2, trial)
        if buffers.changed():  # they would change once for each micro-batch
            return False
        trials += [
            trial.ignoring(1, *way) for way in trial.ways_to_ignore(1, structure.ignored) if way[1] in structure.ignored
        ]
        for variant in trials:
            try:
                with NoRandomness():
                    first, second, whole = (self._call(which, variant)["loss"] for which in range(3))
            except StagewiseError:
                if variant is trial:
                    return False
                continue  # the data cannot have a label on which the loss fails
            weights = [loss.weight(target, size) for target, size in zip(variant.side(1), variant.sizes, strict=False)]
            shares = [1.0, 1.0] if loss.reduction == "sum" else [weight / (sum(weights) or 1) for weight in weights]
            if all(shares) and not is_alike(first * shares[0] + second * shares[1], whole):
                return False
        return True

    def reduction(self) -> Layout:
        """Return ["sum"] or ["mean", COUNTER] if the loss is that beyond doubt, or None if it needs whole batches."""
        trial, module = self._found.trial, self._loss.layer.module
        for part, relation in leaves(self._found.outputs, self._found.layout):
            if relation and relation[0] == "items":
                return None  # samples may differ in size
            if relation and relation[0] == "axis" and part[2].shape[relation[1]] != sum(trial.sizes):
                return None  # samples may differ in their number of rows
        reseed("probe")
        buffers, before, drawn = BufferWatch(module), attributes(module.named_modules()), python_random_state()
        target = trial.side(1)[2]
        with _Structure([self._outputs, target]) as structure:
            self._loss(map_tensors(Tensor.clone, self._outputs[2]), target)
        has_state = buffers.changed() or differing(before, attributes(module.named_modules()))
        if has_state or drawn != python_random_state() or not structure.is_plain:
            return None
        return self._relation(structure)

    def _relation(self, structure: "_Structure") -> Layout:
        trials = [self._found.trial]
        counters = [node[1] for node in nodes_of(self._found.layout) if node[0] == "mean"] + [SAMPLES]
        for number, label in trials[0].ways_to_ignore(1, structure.ignored):
            with contextlib.suppress(StagewiseError):  # the data cannot have a label on which the loss fails
                if label in structure.ignored:
                    self._call(2, uneven := trials[-1].ignoring(1, number, label))
                    trials.append(uneven)
                    counters += [f"target/{number}/{label}/{first}" for first in (0, 1)]
        try:
            runs = [
                (cast(Three, [self._call(which, case) for which in range(3)]), case.count(counters)) for case in trials
            ]
            found = dict((settle_means(relate(*runs[-1]), runs) or [None, ()])[1])
        except (StagewiseError, LookupError):
            return None
        relation = found.get("loss")
        allowed = [relation] if relation == ["sum"] else [relation, ["same"]]
        if not relation or relation[0] not in ("sum", "mean") or any(other not in allowed for other in found.values()):
            return None
        if relation == ["mean", SAMPLES] and len(trials) > 1 and structure.averages_labels:
            return None
        weights = runs[-1][1][relation[1]] if relation[0] == "mean" else []
        shares = [weight / sum(weights) for weight in weights] or [1.0, 1.0]
        return relation if self._gradients_add_up(trials[-1], shares) else None

    @torch.enable_grad()
    def _gradients_add_up(self, trial: Trial, shares: list[float]) -> bool:
        """Compare the gradients of the pieces and the whole. A small, misweighted term hardly shows in the value."""
        layout, (first, second, _) = self._found.layout, self._outputs
        parts = [(part, relation) for part, relation in leaves(self._outputs, layout) if tensors_in(part[2])]
        inputs = [tensor for tensor in tensors_in([first, second]) if tensor.requires_grad]
        joined = join(map_tensors(Tensor.clone, [first, second]), self._found.trial.counts, layout)
        at_once = self._loss(joined, trial.side(1)[2])["loss"]
        in_pieces = self._call(0, trial)["loss"] * shares[0] + self._call(1, trial)["loss"] * shares[1]
        if not (inputs and at_once.requires_grad and in_pieces.requires_grad):
            return True
        gradients = []
        for total in (in_pieces, at_once):
            by_id = dict(zip(map(id, inputs), torch.autograd.grad(total, inputs, materialize_grads=True), strict=True))
            pairs = [
                ([by_id.get(id(tensor), 0) for tensor in tensors_in(part[:2])], relation) for part, relation in parts
            ]
            gradients.append([sum(of_part) if relation == ["same"] else of_part for of_part, relation in pairs])
        return is_alike(*gradients)


class _Structure(TorchDispatchMode):
    """Notices what a few samples cannot show: a choice by value, a divisor from the data, a bound on a total."""

    def __init__(self, data: Any) -> None:
        super().__init__()
        self.ignored: set[int] = set()
        self.averages_labels = self._masks = self._has_other_term = self._is_doubtful = False
        self._from_data = WeakTensorKeyDictionary(dict.fromkeys(tensors_in(data), True))

    @property
    def is_plain(self) -> bool:
        return not (self._is_doubtful or (self.averages_labels and (self._masks or self._has_other_term)))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), func.overloadpacket.__name__.rstrip("_")
        data = [value for value in tensors_in([args, kwargs]) if value in self._from_data]
        self._is_doubtful |= torch.Tag.nondeterministic_seeded in func.tags
        if not data:
            return result
        for value in tensors_in(result):
            self._from_data.update(dict.fromkeys([value] if (base := base_of(value)) is None else [value, base], True))
        if name in _CROSS_ENTROPIES:
            given = named_arguments(func, args, kwargs or {})
            self.ignored.add(given["ignore_index"])
            self.averages_labels |= given["reduction"] == 1
            self._is_doubtful |= given["reduction"] == 1 and given["weight"] is not None
        elif any(value.numel() > 1 for value in data) and any(value.numel() == 1 for value in tensors_in(result)):
            self._has_other_term = True
        self._masks |= name in _MASKING and any(not value.is_floating_point() for value in [*data, *tensors_in(result)])
        is_masked_index = name == "index" and any(value.dtype == torch.bool for value in data)
        self._is_doubtful |= name in _CHOOSING or "unique" in name or is_masked_index
        if any(value.numel() == 1 for value in data) and not (func.is_view or name in _LINEAR):
            is_scaling = len(data) == 1 and (name == "mul" or (name == "div" and data[0] is args[0]))
            self._is_doubtful |= not is_scaling
        return result
