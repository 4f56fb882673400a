"""What `action=plan` shows."""

import textwrap

from stagewise.errors import in_bytes, in_time, listing
from stagewise.planning.costs import MachineCosts
from stagewise.planning.plan import Plan
from stagewise.planning.planner import Planner
from stagewise.planning.simulation import Forecast
from stagewise.report.terminal import table

_COLUMNS = 100


def pinning_overrides(plan: Plan) -> list[str]:
    workers = list(plan.stage_workers)
    placement = [f"partition.placement=[{','.join(map(str, workers))}]"] if workers != list(range(len(workers))) else []
    cuts = [stage.layers[0] for stage in plan.stages[1:]]
    return [f"partition.cuts=[{','.join(cuts)}]", *placement] if cuts else ["partition=single"]


def prediction(planner: Planner, forecast: Forecast) -> str:
    rate = sum(planner.profile.microbatch_sizes) / max(forecast.step_seconds, 1e-9)
    tokens = planner.profile.tokens
    in_tokens = f", {tokens / max(forecast.step_seconds, 1e-9):,.0f} tokens/s" if tokens else ""
    return f"{forecast.step_seconds:.4g} s a step, {rate:,.2f} samples/s{in_tokens}, {forecast.idle_share:.0%} idle"


def describe_plan(planner: Planner, plan: Plan, machines: MachineCosts, basis: str, total_steps: int | None) -> str:
    names = [layer.name for layer in planner.profile.layers]
    traffic, count, rows = planner.traffic(plan), planner.microbatches, []
    memory, times = planner.memory(plan), planner.stage_times(plan, machines)
    # Where each layer is a stage, a row for each would hide the workers' totals.
    for stages in map(plan.stages_of, range(plan.replica_size)) if plan.group else ([stage] for stage in plan.stages):
        numbers, worker = [stage.index for stage in stages], stages[0].worker
        leaving = [flow for flow in traffic if flow.source in numbers and flow.target not in numbers]
        cells = [
            f"{planner.profile.parameters_in(layer for stage in stages for layer in stage.layers):,}",
            in_bytes(sum(memory[number].total for number in numbers)),
            in_time(sum(times[number].per_microbatch * count + times[number].update for number in numbers)),
            in_bytes(sum(flow.forward_bytes for flow in leaving) * count) if leaving else "-",
        ]
        layers = listing((stage.layer_range for stage in stages), most=2)
        rows.append([listing(numbers, most=2), worker, layers, *cells])
    forecast = planner.forecast(plan, machines)
    in_replicas = f" in each of {plan.replicas} replicas" * (plan.replicas > 1)
    process = f" (with {in_bytes(planner.process_bytes)} each for Python and its libraries)"
    lines = [
        table(("stage", "worker", "layers", "parameters", "memory", "time a step", "sends a step"), rows),
        f"\nMemory by worker: {', '.join(map(in_bytes, planner.worker_memory(plan)))}"
        + (process if planner.process_bytes else ""),
        f"\n{plan.schedule}, {count} micro-batches{in_replicas} "
        "(F forward, B backward, W weights; odd ones in lower case):",
        _picture(forecast),
        f"\nPredicted: {prediction(planner, forecast)} ({basis}).",
    ]
    if total_steps:
        lines.append(f"In all: {in_time(total_steps * forecast.step_seconds)} for {total_steps:,} steps.")
    if planner.profile.left_out:
        lines.append(f"The times leave out {planner.profile.left_out}.")
    lines += planner.profile.notes_on_sharing
    lines.append(textwrap.fill(f"The model can be cut before: {', '.join(names[1:])}", 120, break_long_words=False))
    return "\n".join(lines)


def _picture(forecast: Forecast) -> str:
    spans = [span for row in forecast.timeline for span in row]
    start, end = min(span.start for span in spans), max(span.end for span in spans)
    lines = []
    for worker, row in enumerate(forecast.timeline):
        cells = ["."] * _COLUMNS
        for (kind, _, microbatch), *bounds in row:
            first, last = (round((bound - start) / ((end - start) or 1) * _COLUMNS) for bound in bounds)
            cells[first:last] = (kind[0] if microbatch % 2 else kind[0].upper()) * (last - first)
        lines.append(f"{worker:>4} {''.join(cells)}")
    return "\n".join(lines)
