kind: loopback  # all workers are on one host
