kind: rpc  # torch.distributed.rpc over TensorPipe; trusts its network
