kind: manual  # type the same command on each host, in any order, with its own rank
master: null  # HOST or HOST:PORT of rank 0
rank: null  # this host's worker, from 0
