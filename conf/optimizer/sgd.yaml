_target_: torch.optim.SGD  # any torch.optim class; the other keys are its arguments
lr: 0.05  # learning rate
momentum: 0.9  # 0 for plain SGD
weight_decay: 0.0  # L2 penalty
