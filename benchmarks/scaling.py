"""What the simulator predicts from 2 to 256 workers. Nothing here is measured.

python benchmarks/scaling.py
"""

import torch

import stagewise
from stagewise.config.from_data import fill_from_data
from stagewise.config.spec import make_spec
from stagewise.model.profile import profile_model
from stagewise.model.sources import open_builder
from stagewise.planning.costs import Labels, MachineCosts, ModelProfile, estimated_times
from stagewise.planning.planner import Planner
from stagewise.planning.simulation import LinkSpeed
from stagewise.storage.resolved_model import ResolvedModel

LENGTH, MICROBATCHES, FLOPS = 2048, 256, 50e12
MODEL = ["model.depth=64", "model.width=3072", "model.heads=24"]
FACTS = {"vocabulary": 256, "length": LENGTH, "outputs": 256, "head_outputs": 256}
NETWORKS = {"100 Gbit/s": LinkSpeed(20e-6, 100e9 / 8), "10 Gbit/s": LinkSpeed(100e-6, 10e9 / 8)}
SHAPES = [(2, 1), (4, 1), (8, 1), (16, 1), (32, 1), (64, 1), (16, 4), (16, 8), (16, 16), (32, 8), (64, 4)]


def spec_of(stages, replicas):
    overrides = [*MODEL, f"partition.stages={stages}", f"partition.replicas={replicas}"]
    return fill_from_data(make_spec(stagewise.compose(overrides)), lambda name, *_: FACTS.get(name))


def step_seconds(stages, replicas, link):
    planner = Planner(spec_of(stages, replicas), profile)
    plan = planner.first_plan()
    return planner.forecast(plan, MachineCosts([times], links=dict.fromkeys(plan.connections(), link))).step_seconds


builder = open_builder(ResolvedModel(**vars(spec_of(1, 1).model)), 0)
layers, values = profile_model(builder, torch.zeros(1, LENGTH, dtype=torch.long), run=True)
profile = ModelProfile(
    tuple(builder.layers), tuple(layers), values, Labels("", 0, False, None), (1,) * MICROBATCHES, 2, False
)
times = estimated_times(profile, FLOPS)
alone = step_seconds(1, 1, LinkSpeed())
print(f"{profile.parameter_count:,} parameters; {alone:.0f} s a step on one worker\n")
print(f"| Workers | Stages | Replicas | {' | '.join(f'Speed-up at {name}' for name in NETWORKS)} |\n|{'--:|' * 5}")
for stages, replicas in SHAPES:
    gains = [f"{alone / step_seconds(stages, replicas, link):.1f}" for link in NETWORKS.values()]
    print(f"| {stages * replicas} | {stages} | {replicas} | {' | '.join(gains)} |", flush=True)
