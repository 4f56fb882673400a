wandb:  # needs the extra [wandb]
  _target_: stagewise.callbacks.WandB
  project: null  # Default: WANDB_PROJECT, else stagewise
  entity: null  # the team or user. Default: wandb's own
  name: null  # of the run. Default: that of its directory
  offline: false  # only write files, for `wandb sync`. WANDB_MODE=offline does that too
  samples: false  # also send the held-out prompts, their references and the model's answers
  wait: 20  # seconds that the run's end waits for the tracker
