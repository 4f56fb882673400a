"""Finds the stored tensor, if any, that each of a model's names starts from."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from stagewise.errors import StagewiseError, listing
from stagewise.storage.peft_format import adapted_module, open_adapter
from stagewise.storage.resolved_model import ResolvedModel, stored_adapter
from stagewise.storage.tensor_files import StoredTensor
from stagewise.storage.weights import Weights, by_tensor, fit_weights


@dataclass(frozen=True)
class StartingPoint:
    """The sources of a model's tensors. Later ones win: the model's own files, `base`, `weights`, and `peft_folder`."""

    weights: Weights | None
    base: Weights | None
    peft_folder: str | None = None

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
            found |= fit_weights(self.base, shapes, ties, True, fix)
        if self.weights:
            is_adapted = stored_adapter(self.weights.description)
            new = [name for name in shapes if model.adapter and not is_adapted and adapted_module(name)]
            # Tensors that have grown from these weights take their place.
            has_tokens = list(self.weights.description.get("model", {}).get("new_tokens", ())) == list(model.new_tokens)
            grown = () if has_tokens else model.files.grown
            kept = replace(
                self.weights, tensors={key: at for key, at in self.weights.tensors.items() if key not in grown}
            )
            found |= fit_weights(kept, shapes, ties, partial, fix, {*new, *grown, *self.weights.left_out})
        if self.peft_folder and not (self.weights and is_adapted):  # a stored adapter has trained on from that folder
            adapter = Weights(f"adapter.weights={self.peft_folder}", open_adapter(self.peft_folder)[1], {})
            base_names = {name for name in shapes if not adapted_module(name)}
            found |= fit_weights(adapter, shapes, ties, False, "Give the model that it was trained on.", base_names)
        return found
