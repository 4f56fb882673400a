kind: 1f1b  # alternate forward and backward passes, so that few activations are held
