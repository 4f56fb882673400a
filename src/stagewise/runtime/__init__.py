"""What runs inside a worker: stages, the executor, the training loop and checkpoints."""
