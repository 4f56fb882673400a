_target_: torch.optim.lr_scheduler.CosineAnnealingLR  # stepped after each optimizer step
T_max: ${from_data:steps_after_warmup}  # steps over which the rate falls
eta_min: 0.0  # the last rate
