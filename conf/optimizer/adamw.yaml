_target_: torch.optim.AdamW  # any torch.optim class; the other keys are its arguments
lr: 0.002  # learning rate
weight_decay: 0.01  # decoupled weight decay
