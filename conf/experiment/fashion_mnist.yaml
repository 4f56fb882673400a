# @package _global_
# A convnet on Fashion-MNIST, cut in two. Add data.path=DIR. `val_accuracy` is that of the 10,000 test images.
defaults:
  - override /model: convnet
  - override /data: fashion_mnist
  - override /lr_scheduler: cosine

model:
  dropout: 0.2  # before the dense layer
  loss: {label_smoothing: 0.1}  # against overconfidence
optimizer:
  lr: 0.003  # the peak rate
  weight_decay: 0.05  # decoupled weight decay
lr_scheduler:
  warmup_steps: 100  # about a fifth of an epoch
trainer:
  epochs: 4  # of 469 steps each
  microbatches: 4  # larger pieces convolve faster; fewer would leave a stage idle
