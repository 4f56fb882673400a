# @package _global_
# Freezes the model, and trains two thin matrices beside each linear layer. Needs the extra: pip install -e '.[hf]'
adapter:
  kind: lora  # by PEFT
  rank: 16  # the width of the thin matrices
  alpha: 32  # their product counts alpha / rank times
  dropout: null  # on their input. Default: that of the adapter that the run starts from, or else 0
  targets: []  # modules by the end of their names, as [q_proj,v_proj]; * is a wildcard. Default: all linear layers but the output. [all-linear,experts] adds fused experts
  also_train: []  # modules that are trained whole, named in the same way. A classifier's head always is
  weights: null  # a PEFT folder to start from, which also gives rank, alpha, targets and variants such as DoRA
  merge: false  # also write the whole model, with the adapter added in, to weights/
model:
  adamw_lr: 2.0e-4  # thin matrices that start at zero need a higher rate than pretrained weights
