# NumPy arrays, as numpy.savez(file, x=x, y=y) writes them.
path: ???  # the file
input: x  # the inputs' array; x_train, with x_val or x_test, is found too
target: y  # the targets' array, likewise
task: auto  # class or number: what the target is
images: null  # whether the inputs are images. Default: yes for 4 axes, or 3 axes of uint8
val_path: null  # separate validation data, used whole. Default: a seeded part of data.path
val_fraction: 0.1  # the share that is held out when there is no separate validation data
train: &source  # what is not held out
  _target_: stagewise.data.npz.npz
  split: train
  path: ${data.path}
  input: ${data.input}
  target: ${data.target}
  task: ${data.task}
  images: ${data.images}
  val_path: ${data.val_path}
  val_fraction: ${data.val_fraction}
  seed: ${seed}
val: {<<: *source, split: val}  # the held-out part
predict: {<<: *source, split: predict}  # all of data.path
batch_size: 32  # samples in one optimizer step
