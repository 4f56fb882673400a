"""Makes a plan from a profiled model, and predicts a plan's time and memory."""

import bisect
import itertools
import math
from collections.abc import Iterator, Sequence

from stagewise.config.schema import Spec
from stagewise.errors import StagewiseError, counted
from stagewise.planning.costs import LayerProfile, MachineCosts, MatrixProfile, ModelProfile, estimated_times
from stagewise.planning.disclosure import ALLOW, objection
from stagewise.planning.memory import StageMemory, stage_memory
from stagewise.planning.partition import balance, connect, cut
from stagewise.planning.plan import Plan, StagePlan, Tie
from stagewise.planning.schedule import ZERO_BUBBLE, is_ushape
from stagewise.planning.simulation import Forecast, Times, Traffic, simulate

_EXHAUSTIVE_CUTS = 400
_SMALL_ACTIVATIONS = 256 << 20  # bytes, of a whole batch in the whole model
_UPLOAD_SPEED = 1e10  # bytes a second from pinned memory to a GPU, as over PCIe 3
_REACH = (-4, -2, -1, 1, 2, 4)


class Planner:
    """Chooses where to cut a profiled model, and predicts the time and memory of a plan."""

    def __init__(self, spec: Spec, profile: ModelProfile) -> None:
        self.spec, self.profile = spec, profile
        self.measured: MachineCosts | None = None  # the workers, once they have been timed
        self.microbatches = -(-len(profile.microbatch_sizes) // spec.partition.replicas)  # of the busiest replica
        self._number = {layer.name: number for number, layer in enumerate(profile.layers)}
        partition = spec.partition
        self.workers = partition.stage_workers
        is_placed = partition.cuts or partition.placement
        if spec.schedule.kind == "interleaved" and not is_placed and partition.stages > 1:
            stages = min(partition.stages * spec.schedule.chunks, len(profile.layers))
            self.workers = tuple(stage % partition.stages for stage in range(stages))
        # One more stage on worker 0 computes the loss and chooses the tokens, so that neither leaves it.
        self._adds_home_stage = spec.keeps_data_home and not partition.placement and self.workers[-1] != 0
        if self._adds_home_stage:
            self.workers = (*self.workers[: max(partition.stage_count, len(profile.layers) - 1)], 0)

    def first_plan(self) -> Plan:
        """Return the plan with the user's cuts, or else one that is balanced by estimated compute."""
        given, times = [self._number[name] for name in self.spec.partition.cuts], estimated_times(self.profile)
        if given and self._adds_home_stage:
            return self._with_home_stage(given, MachineCosts([times]))
        if len(self.workers) > len(times):
            raise self._no_home_stage(f"the model has only {counted(len(times), 'layer')}", "Use fewer stages")
        plan = self.plan(given or self._balanced(times))
        if given or not self.spec.keeps_data_home or self.allows(plan):
            return plan
        return self.best_plan(MachineCosts([times]))

    def _with_home_stage(self, cuts: list[int], machines: MachineCosts) -> Plan:
        """Keep the user's cuts, and add the one at which the model comes back to worker 0."""
        plans = [self.plan([*cuts, last]) for last in range(cuts[-1] + 1, len(self.profile.layers))]
        if not plans:
            raise self._no_home_stage("partition.cuts leaves no layer for that", "Cut earlier")
        return min(plans, key=lambda plan: (not self.allows(plan), self.forecast(plan, machines).step_seconds))

    def _no_home_stage(self, problem: str, fix: str) -> StagewiseError:
        return StagewiseError(
            f"topology={self.spec.topology.kind} keeps the labels on worker 0, so that needs the first layers and the "
            f"last, with each other worker's in between. But {problem}. {fix}, or {ALLOW}."
        )

    def _balanced(self, times: Sequence[Times]) -> list[int]:
        costs = [cost.per_microbatch * self.microbatches + cost.update for cost in times]
        if self.spec.keeps_data_home and is_ushape(self.workers):
            for cuts in self._u_cuts(costs):
                if self.allows(self.plan(cuts)):
                    return cuts
        return self._evenly(costs, self.workers)

    def _u_cuts(self, costs: list[float]) -> Iterator[list[int]]:
        """Yield cuts that give all workers equal work. The shortest first stage, which feeds them soonest, leads."""
        layers = self.profile.layers
        end = max((number for number, layer in enumerate(layers) if layer.parameters), default=len(layers) - 1)
        for first in range(1, end - len(self.workers) + 3):
            at_home = sum(costs[:first]) + sum(costs[end:])
            yield [first, *(first + cut for cut in self._evenly([*costs[first:end], at_home], self.workers[1:]))]

    def _evenly(self, costs: Sequence[float], workers: Sequence[int]) -> list[int]:
        stages = len(workers)
        if not self.profile.has_adapter or self.spec.schedule.recompute or self.microbatches < 3 * stages:
            return balance(costs, workers)
        # A stage waits for those before it at both ends of a step, and has no weight gradients to fill that time with.
        return balance(costs, workers, [1 + stage / self.microbatches for stage in range(stages)])

    def plan(self, cuts: Sequence[int]) -> Plan:
        spec, profile = self.spec, self.profile
        stages = cut(profile.graph, cuts, self.workers)
        return Plan(
            stages=stages,
            edges=connect(profile.graph, stages, profile.behaviour.aliases),
            ties=self.ties(stages),
            schedule="gpipe" if profile.loss_needs_whole_batch else spec.schedule.kind,
            in_flight=spec.schedule.in_flight or (spec.trainer.microbatches if self._may_run_ahead() else None),
            smallest_microbatch=2 if any(layer.has_batch_norm for layer in profile.layers) else 1,
            replicas=spec.partition.replicas,
            behaviour=profile.behaviour,
        )

    def _may_run_ahead(self) -> bool:
        """Return whether to have all micro-batches in flight, to hide a round trip or small steps' jitter."""
        spec, whole = self.spec, sum(layer.activation_bytes for layer in self.profile.layers) * self.microbatches
        is_small = 0 < whole < _SMALL_ACTIVATIONS and not spec.partition.memory_gb
        return spec.topology.traits.crosses_internet or (is_small and spec.schedule.kind == ZERO_BUBBLE)

    def ties(self, stages: Sequence[StagePlan]) -> tuple[Tie, ...]:
        worker_of = {layer: stage.worker for stage in stages for layer in stage.layers}
        holders: dict[str, list[tuple[bool, int]]] = {}
        model, changed = self.spec.model, self.profile.behaviour.changed
        for layer in self.profile.layers:
            # Each worker makes or reads the same value by itself, and nothing changes it.
            apart = {matrix.name for matrix in layer.matrices if matrix.is_frozen and matrix.name not in changed}
            for name in layer.parameters:
                if name in apart and (model.name or (model.module and self.profile.has_adapter)):
                    continue
                holders.setdefault(name, []).append((name not in layer.state, worker_of[layer.name]))
        shared = {name: sorted(held) for name, held in holders.items() if len({worker for _, worker in held}) > 1}
        return tuple(
            Tie(name, tuple(dict.fromkeys(worker for _, worker in held)), self._stages_to_tell(name, stages))
            for name, held in shared.items()
        )

    def _stages_to_tell(self, parameter: str, stages: Sequence[StagePlan]) -> tuple[int, ...]:
        if parameter not in self.profile.behaviour.changed:
            return ()
        holding = {layer.name for layer in self.profile.layers if parameter in layer.parameters}
        return tuple(stage.index for stage in stages if holding.intersection(stage.layers))

    def traffic(self, plan: Plan) -> list[Traffic]:
        values, compression = self.profile.values, self.spec.backend.compression
        sizes = [
            [values[name].wire_bytes(compression) for name in edge.values if name in values] for edge in plan.edges
        ]
        return [
            Traffic(edge.source, edge.target, sum(size[0] for size in edge_sizes), sum(size[1] for size in edge_sizes))
            for edge, edge_sizes in zip(plan.edges, sizes, strict=True)
        ]

    def stage_times(self, plan: Plan, machines: MachineCosts) -> list[Times]:
        """Return each stage's times. A pass lasts as long as its reading does, if that is the slower."""
        times = []
        for stage in plan.stages:
            cost = sum((machines.times_on(stage.worker)[self._number[name]] for name in stage.layers), Times())
            again = self._recomputing_seconds(plan, stage, machines) if plan.recomputes and cost.backward else 0.0
            forward, backward = cost.forward, cost.backward + again
            if size := self._read_in_a_pass(plan, stage) + sum(self._spilled(plan, stage)):
                speed = self.reading_speed(plan, stage.worker, machines)
                forward, backward = (
                    own and max(own + self._waiting_seconds(plan, stage, speed, own), size / speed)
                    for own in (forward or size / speed, backward)
                )
            times.append(Times(forward, backward, cost.weights, cost.update))
        return times

    def _waiting_seconds(self, plan: Plan, stage: StagePlan, speed: float, seconds: float) -> float:
        """Return a micro-batch's share of the wait for the part of its stage that could not be read ahead."""
        size, window = self._streamed_in(plan, stage), plan.streaming_of(stage.worker).window_bytes
        if not plan.group or size > window:  # the window then moves on piece by piece
            return 0.0
        return max(0.0, (2 * size - window) / speed - seconds) / plan.group

    def _recomputing_seconds(self, plan: Plan, stage: StagePlan, machines: MachineCosts) -> float:
        numbers, times = map(self._number.__getitem__, stage.layers), machines.times_on(stage.worker)
        return sum(
            times[number].forward * (self.profile.spilled(self.profile.layers[number])[1] if plan.spills else 1)
            for number in numbers
        )

    def _spilled(self, plan: Plan, stage: StagePlan) -> list[float]:
        """Return the bytes that each of the stage's layers writes for a micro-batch, and reads back."""
        layers = stage.layers if plan.spills else ()
        return [self.profile.spilled(self.profile.layers[self._number[name]])[0] for name in layers]

    def bytes_spilled(self, plan: Plan, worker: int) -> float:
        return self.microbatches * sum(sum(self._spilled(plan, stage)) for stage in plan.stages_of(worker))

    def reading_speed(self, plan: Plan, worker: int, machines: MachineCosts) -> float:
        """Return the bytes a second that a worker streams. What a GPU's worker has pinned needs no disk."""
        if not (pinned := plan.streaming_of(worker).host_bytes):
            return machines.disks[worker]
        share = pinned / self.streamed_bytes(plan, worker)
        return 1 / (share / _UPLOAD_SPEED + (1 - share) / machines.disks[worker])

    def _read_in_a_pass(self, plan: Plan, stage: StagePlan) -> float:
        """Return what a stage streams for each micro-batch. A group shares one read, if the window holds the stage."""
        streaming, size = plan.streaming_of(stage.worker), self._streamed_in(plan, stage)
        passes = -(-self.microbatches // plan.group) if plan.group and size <= streaming.window_bytes else None
        return size * (passes or self.microbatches) / self.microbatches

    def _streamed_in(self, plan: Plan, stage: StagePlan) -> float:
        streamed = set(plan.streaming_of(stage.worker).weights)
        matrices = [matrix for matrix in self._matrices(stage.layers) if matrix.name in streamed]
        return sum(matrix.held_bytes for matrix in matrices if not matrix.is_lookup)

    def bytes_read(self, plan: Plan, worker: int) -> float:
        """Return what a worker reads from its disk for a batch, or in generating for a token."""
        traits, each = self.spec.action_traits, sum(self._read_in_a_pass(plan, at) for at in plan.stages_of(worker))
        return each if traits.generates else each * self.microbatches * (1 + traits.plans_for_training)

    def frozen_bytes(self, plan: Plan, worker: int) -> float:
        held = self._matrices(plan.layers_of(worker))
        return sum({matrix.name: matrix.held_bytes for matrix in held if matrix.is_frozen}.values())

    def streamed_bytes(self, plan: Plan, worker: int) -> float:
        sizes = {matrix.name: matrix.held_bytes for matrix in self._matrices(plan.layers_of(worker))}
        return sum(sizes[name] for name in plan.streaming_of(worker).weights)

    def _matrices(self, layers: Sequence[str]) -> list[MatrixProfile]:
        return [matrix for name in layers for matrix in self.profile.layers[self._number[name]].matrices]

    def bound_by_disks(self, machines: MachineCosts) -> MachineCosts:
        """Return the machines as if each had any amount of memory, but read each layer once for a batch's passes."""

        def bound(cost: Times, layer: LayerProfile, speed: float) -> Times:
            size = sum(matrix.held_bytes for matrix in layer.matrices if matrix.is_frozen and not matrix.is_lookup)
            reading = size / speed / self.microbatches
            return Times(max(cost.forward, reading), max(cost.backward, reading), cost.weights, cost.update)

        rows = [
            [bound(cost, layer, speed) for cost, layer in zip(machines.times_on(at), self.profile.layers, strict=True)]
            for at, speed in enumerate(machines.disks)
        ]
        return MachineCosts(rows, links=machines.links)

    def forecast(self, plan: Plan, machines: MachineCosts) -> Forecast:
        actions = plan.passes(self.microbatches)
        in_lockstep = bool(plan.ties or self.spec.trainer.clip_norm)
        times, traffic = self.stage_times(plan, machines), self.traffic(plan)
        reducing = [self._reducing_seconds(plan, worker, machines) for worker in range(plan.replica_size)]
        return simulate(actions, plan.stage_workers, times, traffic, machines.link, in_lockstep, reducing)

    def _reducing_seconds(self, plan: Plan, worker: int, machines: MachineCosts) -> float:
        """Return the time of a ring all-reduce of the worker's gradients, taken to overlap with nothing."""
        size = sum(self.profile.layers[self._number[name]].trainable_bytes for name in plan.layers_of(worker))
        speed = machines.link(0, plan.replica_size)
        return 2 * (plan.replicas - 1) * (speed.latency + size / plan.replicas / speed.bytes_per_second)

    def memory(self, plan: Plan) -> list[StageMemory]:
        return stage_memory(self.spec, self.profile, plan, self.microbatches)

    @property
    def process_bytes(self) -> float:
        """The memory of a worker with no layers. It counts only for a pretrained model in the host's memory."""
        on_the_host = set(self.spec.partition.devices) <= {"auto", "cpu"}
        return self.profile.process_bytes * bool(self.spec.model.name and on_the_host)

    def worker_memory(self, plan: Plan) -> list[float]:
        totals = [self.process_bytes] * plan.replica_size
        for stage, memory in zip(plan.stages, self.memory(plan), strict=True):
            totals[stage.worker] += memory.total
        return totals

    def stages_that_fit(self, room: float) -> int | None:
        """Return the fewest stages of `room` bytes each that hold the model, or None if no number of them does."""
        layers = self.profile.layers
        copies = self.spec.action_traits.plans_for_training * (1 + self.profile.optimizer_copies)
        weights = [
            layer.state_bytes + layer.trainable_bytes * copies + self.profile.full_cache_bytes(layer)
            for layer in layers
        ]
        if max(weights) > room:
            return None

        def fits(count: int) -> bool:
            stages = cut(self.profile.graph, balance(weights, range(count)), range(count))
            settings = self.spec.schedule
            plan = Plan(stages, (), (), settings.kind, settings.in_flight, behaviour=self.profile.behaviour)
            return max(self.worker_memory(plan)) <= room

        counts = range(max(1, math.ceil(sum(weights) / room)), len(layers) + 1)
        first = bisect.bisect_left(counts, True, key=fits)
        return counts[first] if first < len(counts) else None

    def best_plan(self, machines: MachineCosts) -> Plan:
        """Return the allowed plan that fits with the lowest simulated step time, or else the nearest to fitting."""
        scores: dict[tuple[int, ...], tuple[bool, float, float]] = {}

        def score(cuts: tuple[int, ...]) -> tuple[bool, float, float]:
            if cuts not in scores:
                plan = self.plan(cuts)
                needs = zip(self.worker_memory(plan), machines.memory, strict=False)
                excess = sum(max(0.0, needed - room) for needed, room in needs)
                scores[cuts] = not self.allows(plan), excess, self.forecast(plan, machines).step_seconds
            return scores[cuts]

        places, count = range(1, len(self.profile.layers)), len(self.workers) - 1
        if math.comb(len(places), count) <= _EXHAUSTIVE_CUTS:
            return self.plan(min(itertools.combinations(places, count), key=score))
        best = min(map(tuple, (self._balanced(machines.times_on(0)), self._by_speed(machines))), key=score)
        while score(nearby := min(_neighbours(best, len(places)), key=score, default=best)) < score(best):
            best = nearby
        return self.plan(best)

    def nearby_plan(self, plan: Plan) -> Plan:
        """Return the allowed plan with some cuts moved that needs least memory, or `plan` if there is none."""
        cuts = tuple(self._number[stage.layers[0]] for stage in plan.stages[1:])
        others = filter(self.allows, map(self.plan, _neighbours(cuts, len(self.profile.layers) - 1)))
        return min(others, key=lambda other: max(self.worker_memory(other)), default=plan)

    def _by_speed(self, machines: MachineCosts) -> list[int]:
        """Return cuts that are balanced as if each worker were faster or slower than worker 0 by one factor."""
        totals = [sum(cost.per_microbatch for cost in row) or 1.0 for row in machines.times]
        costs = [cost.per_microbatch for cost in machines.times_on(0)]
        return balance(costs, self.workers, [totals[worker % len(totals)] / totals[0] for worker in self.workers])

    def allows(self, plan: Plan) -> bool:
        values = self.profile.values
        if any(values[name].outline is None for edge in plan.edges for name in edge.values if name in values):
            return False
        return objection(self.spec, plan, self.profile) is None


def _neighbours(cuts: tuple[int, ...], last: int) -> Iterator[tuple[int, ...]]:
    """Yield the cuts with one of them moved, alone or together with all before it or all after it."""
    for index, step in itertools.product(range(len(cuts)), _REACH):
        for first, end in ((index, index + 1), (0, index + 1), (index, len(cuts))):
            moved = tuple(place + step * (first <= number < end) for number, place in enumerate(cuts))
            if all(before < after for before, after in itertools.pairwise([0, *moved, last + 1])):
                yield moved
