kind: torchrun  # one worker for each process that torchrun starts
master: null  # HOST of rank 0, if the other hosts cannot resolve torchrun's MASTER_ADDR
