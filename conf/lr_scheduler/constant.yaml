_target_: null  # the rate stays as it is; or any torch.optim.lr_scheduler class, with its arguments
