# Every key with its default. A group's option, yours included, lists only what differs from this file.
defaults:
  - _self_
  - model: gpt_tiny
  - adapter: none
  - objective: supervised
  - data: python_docs
  - partition: 2way
  - backend: grpc
  - topology: local
  - interface: auto
  - timeouts: default
  - schedule: zero_bubble
  - optimizer: adamw
  - lr_scheduler: constant
  - trainer: default
  - metrics: null
  - callbacks: null
  - experiment: null
  - override hydra/help: stagewise
  - override hydra/job_logging: none

seed: 0  # decides initial weights, batch order and dropout
action: train  # train, evaluate, predict, generate, chat, export (for Ollama and others), verify (compare with plain PyTorch), plan (show the cut), doctor (check the network) or serve (on a cloud VM)
from_run: null  # a run directory or a checkpoint that gives the model, the data settings, the adapter and the (best) weights
repeat: null  # a run directory to train again from its start, with its whole config and its code

model:
  layers: {}  # name: {_target_: ...}, in order; _repeat_ and _inputs_ are optional
  module: null  # in place of layers: {_target_: ...} that gives any nn.Module
  keywords: {}  # constant keyword arguments for the module's forward
  output: null  # the key, field or index of the module's output that the loss gets. Default: all of it
  loss: {_target_: torch.nn.CrossEntropyLoss}  # called as loss(output, target); null if the model computes its own
  reduction: auto  # how your own loss combines samples: mean, sum, or batch (it needs the whole batch)
  tie: []  # groups of parameter names that are one parameter; the first gives the initial value
  freeze: []  # layers or parameters that are not trained; * is a wildcard
  frozen_dtype: stored  # how frozen weights are held: stored (as their files have them), fp32, bf16, int8 or nf4
  offload: auto  # stream frozen weights from disk: auto (those that do not fit in memory), never or always
  weights: null  # initial weights: a .safetensors file, or a run's directory, weights/, adapter/ or checkpoint
  partial_weights: false  # load only the tensors that fit, and leave the rest as initialised
  adamw_lr: 0.002  # the default of optimizer.lr under optimizer=adamw

adapter:
  kind: none  # set by the option that you choose

objective: {}  # {_target_: ...} of a subclass of Objective, in place of supervised training

data:
  train: null  # {_target_: ...} that gives a torch Dataset of (input, target), or of dicts with labels
  val: null  # the same, for evaluation
  predict: null  # the same, for action=predict; it needs no targets. Default: val
  batch_size: 32  # samples in one optimizer step
  shuffle: true  # a new seeded order each epoch (map-style datasets)
  num_workers: 0  # processes that load batches
  collate: null  # {_target_: ...} that turns a list of samples into (input, target)
  sampler: null  # {_target_: ...} that gives the indices of one epoch, in place of shuffle
  batch_axis: 0  # the axis of the samples in a batch's input, where collating does not show it

partition:
  stages: 2  # how many stages, balanced by estimated compute
  cuts: []  # the first layer of each later stage; when given, it sets the number of stages
  placement: null  # each stage's worker, as [0,1,0], or ushape. Default: a worker each
  devices: auto  # one for all, or one a stage: auto (a GPU of its own, else the CPU), cpu, or any accelerator that torch knows, as cuda, xpu:1 or mps
  replicas: 1  # copies of the pipeline, which share each batch
  measure: false  # choose the cuts by timing the layers and links on the workers
  memory_gb: null  # what each worker may use. Default: its share of its host or its GPU

topology:
  kind: local  # set by the option that you choose
  key_file: ~/.stagewise/key  # the secret that hosts of backend=grpc share; local, ssh and Slurm runs make their own
  port: 50051  # the one port of action=serve and topology=cloud
  allow_other_code: false  # go on although the hosts' copies of your Python files differ

backend:
  kind: grpc  # set by the option that you choose
  compression: none  # none, bf16 or int8, for activations and gradients
  ports: null  # backend=grpc only: listen inside this range, as 53550-53559
  device_maps: false  # backend=rpc only: hand tensors from GPU to GPU, with maps derived from the partition
  bucket_mb: 25  # gradients that replicas sum in one collective

interface:
  kind: auto  # set by the option that you choose
  name: null  # the interface on every host, as ib0; several as ib0,eth1 (the first that exists)
  subnet: null  # use the interface with an address in this network, as 10.1.0.0/16
  family: auto  # auto, ipv4 or ipv6
  per_host: {}  # host name: interface; wins over name and subnet
  allow_public: false  # let rpc and gloo, which have no authentication, use a public address

timeouts:
  join: 300  # seconds for all hosts to arrive and connect
  step: 1800  # seconds for one step, one evaluation batch, or setting up
  heartbeat: 30  # seconds of silence after which a host or worker counts as lost
  rejoin: null  # seconds for a lost host to come back, before the model is cut anew for the others. Default: timeouts.join
  shutdown: 30  # seconds for workers to exit before they are killed

schedule:
  kind: zero_bubble  # set by the option that you choose
  recompute: false  # keep only each layer's input, and compute the rest again in the backward pass
  defer_mb: 512  # zero_bubble: memory that a stage may hold for weight gradients that it has put off
  chunks: 2  # interleaved: stages for each worker
  in_flight: null  # micro-batches that the first stage may run ahead. Default: see docs/partitions.md

optimizer:
  groups: []  # other settings by parameter pattern: [{params: ["*.bias"], weight_decay: 0}]

lr_scheduler:
  warmup_steps: 0  # raise the rate linearly over this many steps first

trainer:
  steps: null  # the run's total, across epochs and resumes. With no epochs either: 60
  epochs: null  # passes over the data; with steps too, the run ends at whichever comes first
  microbatches: ${auto:8}  # pieces of a batch that move through the stages at the same time. Default: 8, or a faster number where that cannot change the result
  allow_inexact: false  # train although no setting makes the run exact; the caveat is still given
  share_prefixes: true  # compute a prefix that several chats of a batch have only once, where that cannot change the result
  clip_norm: null  # clip gradients to this global norm
  precision: fp32  # fp32, bf16 (autocast), or fp16 (autocast and loss scaling)
  compile: false  # run every stage's layers through torch.compile
  kernels: auto  # for matrix products on a CPU: auto (the faster, as measured on each host), default (torch's own) or onednn
  threads: null  # compute threads of each worker. Default: OMP_NUM_THREADS, else the machine's cores, shared out
  eval_every: null  # steps between evaluations; there is always one at the end
  monitor: val_loss  # the number of an evaluation that decides which step is the best
  monitor_mode: auto  # whether its lowest or its highest value is the best. Default: as the metric says, else the lowest
  ema: null  # the decay of an average of the weights, which is then what is evaluated and saved
  checkpoint_every: null  # steps between checkpoints, besides one at each new best. Default: as often as takes 2% of the time
  keep_checkpoints: 3  # how many recent checkpoints stay, beside the best
  max_restarts: 3  # restarts after a worker dies, freezes or is cut off
  resume: null  # a run directory or a checkpoint to go on from, with that run's whole config
  trace_every: null  # time 4 steps in every N for report.html and trace.json; 0 for none. Default: ever more rarely

generate:
  prompt: null  # the one prompt, whose answer is streamed to the terminal. Default: the prompts in data.path
  system: null  # a system prompt, for the prompts that have none
  max_new_tokens: null  # the longest answer. Default: as the model's generation_config.json says, or else 256
  stop: []  # an answer ends before the first of these texts
  temperature: 0.0  # 0 takes the likeliest token; above that, tokens are drawn, as the seed decides
  top_p: null  # draw only among the likeliest tokens that together have this probability. Default: the model's own, or else 1
  config: {}  # changes to the model's generation_config.json, as +generate.config.repetition_penalty=1.1
  samples: 3  # held-out prompts that a chat model answers before the first step and at each evaluation
  samples_share: 0.1  # of a run's time that those may take, beyond which they are cut off or left out; null for no limit

plan:
  gflops: null  # what each worker reaches in matrix products, in GFLOP/s. Default: as measured here
  link_mbit: null  # the speed of each link, in Mbit/s. Default: instant
  latency_ms: 0.0  # of each link, one way
  disk_mb: null  # how fast each worker reads streamed weights, in MB/s. Default: as measured here

metrics: {}  # name: {_target_: ...} of a torchmetrics metric, written as val_NAME; null switches one off

callbacks: {}  # name: {_target_: ...}; null switches one off

hydra:
  run:
    dir: ${new_run_dir:outputs,${topology.kind}}
  sweep:
    dir: ${new_run_dir:outputs,${topology.kind}}
    subdir: ${hydra.job.num}
  job:
    name: stagewise
    chdir: false
