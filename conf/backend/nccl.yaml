kind: nccl  # like gloo, with tensors straight from GPU to GPU; needs a GPU for each worker
