"""Finds the stored tensor, if any, that each of a model's names starts from."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from stagewise.errors import StagewiseError, listing
from stagewise.storage.peft_format import TOKEN_ROWS, adapted_module
from stagewise.storage.resolved_model import ResolvedModel, stored_adapter
from stagewise.storage.tensor_files import StoredTensor
from stagewise.storage.weights import Weights, by_tensor, fit_weights, overlaid


@dataclass(frozen=True)
class StartingPoint:
    """The sources of a model's tensors. Later ones win: the model's own files, `base`, `weights`, and a PEFT folder."""

    weights: Weights | None
    base: Weights | None

    def tensors(
        self,
        model: ResolvedModel,
        shapes: Mapping[str, list[int]],
        canonical: Mapping[str, str],
        partial: bool,
        fix: str,
    ) -> dict[str, StoredTensor]:
        """Return the stored tensors that the model starts from, by `ResolvedModel.stored_name`."""
        rename = model.stored_name
        shapes = {rename(name): shape for name, shape in shapes.items()}
        ties = {rename(name): rename(tie) for name, tie in canonical.items()}
        found = dict(model.files.tensors)
        if homeless := [name for name in by_tensor(found) if name not in shapes]:
            raise StagewiseError(
                f"model.name={model.name}: as it is built, with its adapter if any, the model has no place for "
                f"{listing(homeless, most=6)}, which its files hold. Choose other adapter.targets, or adapter=none."
            )
        if self.base:
            found = overlaid(found, fit_weights(self.base, shapes, ties, True, fix))
        if self.weights:
            is_adapted = stored_adapter(self.weights.description)
            new = [name for name in shapes if model.adapter and not is_adapted and adapted_module(name)]
            # Tensors that have grown from these weights take their place.
            has_tokens = list(self.weights.description.get("model", {}).get("new_tokens", ())) == list(model.new_tokens)
            grown = () if has_tokens else model.files.grown
            kept = replace(
                self.weights, tensors={key: at for key, at in self.weights.tensors.items() if key not in grown}
            )
            found = overlaid(
                found, fit_weights(kept, shapes, ties, partial, fix, {*new, *grown, *self.weights.left_out})
            )
        if model.files.of_adapter and not (self.weights and is_adapted):  # a stored adapter has trained on from those
            adapter = Weights("the folder of adapter.weights", model.files.of_adapter, {})
            others = {name for name in shapes if not adapted_module(name) or TOKEN_ROWS in name}
            fix = "Give the model that it was trained on."
            found = overlaid(found, fit_weights(adapter, shapes, ties, False, fix, others))
        return found
