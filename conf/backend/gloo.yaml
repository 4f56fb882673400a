kind: gloo  # torch.distributed send and recv; trusts its network
