tensorboard:  # needs the extra [tensorboard]
  _target_: stagewise.callbacks.TensorBoard
  directory: null  # Default: tensorboard/ in the run directory
