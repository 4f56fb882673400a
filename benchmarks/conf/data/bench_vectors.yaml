train: {_target_: workloads.vectors}
batch_size: 256
