kind: slurm  # submits from a login node, calls srun in an allocation, is one worker under srun
nodes: null  # Default: a node for each worker
time: null  # time limit in Slurm's notation, as 90 (minutes) or "1-12:00:00"
queue: null  # Slurm's partition
account: null  # the account to charge
memory: null  # for each node, as 16G
cpus: null  # for each worker
gpus: null  # for each worker, as 1 or a100:1
setup: []  # shell lines that run first, as ["module load python"]
sbatch_flags: []  # further flags for sbatch, as ["--qos=long"]
srun_flags: []  # further flags for srun
warn_before: 120  # seconds before the time limit at which the run saves and requeues itself
wait: true  # follow the job; false returns once it is queued
dry_run: false  # only write the sbatch script
master: null  # HOST of rank 0, if node names do not resolve on the nodes
