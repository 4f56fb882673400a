kind: interleaved  # several stages for each worker (schedule.chunks), dealt out in turn
