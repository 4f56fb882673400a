# Heavy layers first, then light ones, with one narrow place among them.
layers:
  up: {_target_: torch.nn.Linear, in_features: 512, out_features: 1536}
  heavy: {_target_: torch.nn.Linear, in_features: 1536, out_features: 1536, _repeat_: 2}
  down: {_target_: torch.nn.Linear, in_features: 1536, out_features: 64}
  back: {_target_: torch.nn.Linear, in_features: 64, out_features: 512}
  light: {_target_: workloads.dense, _repeat_: 3}
