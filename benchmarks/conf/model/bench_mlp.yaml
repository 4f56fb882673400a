layers:
  dense: {_target_: workloads.dense, _repeat_: 7}
  head: {_target_: torch.nn.Linear, in_features: 512, out_features: 512}
loss: {_target_: stagewise.models.loss.SupervisedLoss}
