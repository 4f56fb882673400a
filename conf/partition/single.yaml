stages: 1  # the whole model on one worker
