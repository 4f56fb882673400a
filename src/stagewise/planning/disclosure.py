"""Says what a plan has worker 0 send to other machines, and refuses a plan that would send the data itself."""

from stagewise.config.schema import Spec
from stagewise.errors import StagewiseError, in_bytes, listing
from stagewise.planning.costs import ModelProfile, ValueProfile
from stagewise.planning.plan import RANDOM_STATE, Plan, source_of, sources_of

ALLOW = "add topology.allow_raw_input=true"


def objection(spec: Spec, plan: Plan, profile: ModelProfile) -> str | None:
    """Return why the plan would let an input, a label, a prompt or a generated token leave worker 0, if it would."""
    if not spec.keeps_data_home or plan.workers == 1:
        return None
    if _sends_labels(spec, plan) or _samples_elsewhere(spec, plan):
        return (
            f"This partition ends on worker {plan.loss_worker}, which would get the labels and the generated tokens. "
            f"End partition.placement with 0, or drop that key, or {ALLOW}."
        )
    if tied := _ties_leaving(plan):
        return (
            f"{tied[0]} is tied between this machine and another, which would send it and its gradients, and those "
            f"show the input. Choose partition.cuts that keep all layers with that weight here, or {ALLOW}."
        )
    for name in plan.values_leaving(0):
        if name not in profile.values:
            return (
                f"It is not known whether '{source_of(name)}' holds raw input, since the layers up to it fail on a "
                f"trial batch. Run with topology=local to see why, or {ALLOW}."
            )
        if profile.values[name].raw:
            return (
                f"This partition would send the raw input to another host: '{source_of(name)}' has passed no layer "
                "with parameters, or only an embedding. Cut later with partition.cuts=[LAYER], keep the layers that "
                f"read it on worker 0 with partition.placement, or {ALLOW}."
            )
    last = plan.stages[-1]
    if _sends_labels_gradient(spec, plan, profile):
        return (
            f"The last stage ({last.layer_range}) has no parameters, so the gradient that it sends back would show "
            f"the labels. Cut earlier with partition.cuts, or {ALLOW}."
        )
    return None


def _sends_labels(spec: Spec, plan: Plan) -> bool:
    """Return whether another worker gets the targets, which commands carry to each replica's last stage."""
    return spec.action_traits.needs_targets and any(plan.counterparts(plan.loss_worker))


def _samples_elsewhere(spec: Spec, plan: Plan) -> bool:
    return spec.action_traits.generates and plan.loss_worker != 0


def _sends_labels_gradient(spec: Spec, plan: Plan, profile: ModelProfile) -> bool:
    """Return whether the gradient that leaves is the loss's own, which is much like the output less the label."""
    at_home = [name for stage in plan.stages[_last_away(plan) + 1 :] for name in stage.layers]
    return spec.action_traits.plans_for_training and bool(at_home) and not profile.parameters_in(at_home)


def _last_away(plan: Plan) -> int:
    return max((stage.index for stage in plan.stages if stage.worker), default=-1)


def _ties_leaving(plan: Plan) -> list[str]:
    return [tie.name for tie in plan.ties if 0 in tie.workers]


def disclose(spec: Spec, plan: Plan, profile: ModelProfile) -> list[str]:
    """Return notes on what leaves worker 0. Raise if the plan has an objection."""
    if refusal := objection(spec, plan, profile):
        raise StagewiseError(refusal)
    if plan.workers == 1:
        return ["Nothing leaves this machine: all stages are on worker 0."]
    traits, values, leaving = spec.action_traits, profile.values, plan.values_leaving(0)
    activations = [name for name in leaving if not name.endswith(RANDOM_STATE)]
    # Under the name of the layer that hands them on, which is the embedding, these would look like tokens.
    counts = [name for name in activations if profile.is_packed and name in values and _is_only_counts(values[name])]
    shown = [name for name in activations if name not in counts]
    shapes = [source_of(name) + (f" {values[name].shapes}" if name in values else "") for name in shown]
    shapes += ["the texts' positions and lengths"] * bool(counts)
    shapes += ["dropout's random state"] * (activations != list(leaving))
    inputs = [f"in '{source_of(name)}'" for name in activations if name not in values or values[name].raw]
    if plan.replicas > 1:
        inputs.append("each replica's share")
    sent = {"activations of each micro-batch": listing(shapes)}
    if traits.plans_for_training and plan.values_arriving(0):
        sent["gradients of"] = listing(sources_of(plan.values_arriving(0)))
    sent["prompts" if traits.generates else "inputs"] = listing(inputs)
    if traits.generates:
        sent["generated tokens"] = (
            f"worker {plan.loss_worker} chooses them, and gets the prompts too if a generation setting reads them"
            if _samples_elsewhere(spec, plan)
            else ""
        )
    elif _sends_labels(spec, plan):
        itself = ", which are the data itself" if profile.labels.repeat_the_input else ""
        sent["labels"] = f"{profile.labels.shapes} a batch{itself}"
    else:
        sent["labels"] = "in the gradients" if _sends_labels_gradient(spec, plan, profile) else ""
    if weights := ["all of worker 0's"] if plan.replicas > 1 else _ties_leaving(plan):
        sent["weights and their gradients"] = listing(weights)
    if plan.has_central_optimizer:
        sent["from the optimizer"] = "the new weights of the other workers' layers"
    amount = "" if traits.generates or plan.replicas > 1 else f", about {in_bytes(_bytes(spec, plan, profile))} a step"
    return [f"What leaves this machine{amount}:", *(f"  {what}: {text or 'none'}" for what, text in sent.items())]


def _is_only_counts(value: ValueProfile) -> bool:
    return bool(value.other_bytes) and not (value.elements or value.raw)


def _bytes(spec: Spec, plan: Plan, profile: ModelProfile) -> float:
    sizes = {name: value.wire_bytes(spec.backend.compression) for name, value in profile.values.items()}
    returned = plan.values_arriving(0) if spec.action_traits.plans_for_training else []
    size = sum(sizes[name][0] for name in plan.values_leaving(0) if name in sizes)
    size += sum(sizes[name][1] for name in returned if name in sizes)
    microbatches = sum(profile.microbatch_sizes) / profile.microbatch_sizes[0]
    at_home = plan.layers_of(0)
    updated = sum(layer.trainable_bytes for layer in profile.layers if layer.name not in at_home)
    return size * microbatches + _sends_labels(spec, plan) * profile.labels.size + plan.has_central_optimizer * updated
