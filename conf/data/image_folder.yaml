# Images in a folder for each class: PATH/CLASS/picture.jpg, or PATH/train/CLASS/... beside PATH/val/CLASS/...
path: ???  # the folder
size: 64  # every image is resized to size x size
channels: 3  # 3 for colour, 1 for grey
val_path: null  # separate validation data, used whole. Default: a seeded part of data.path
val_fraction: 0.1  # the share that is held out when there is no separate validation data
train: &source  # what is not held out
  _target_: stagewise.data.image_folder.image_folder
  split: train
  path: ${data.path}
  size: ${data.size}
  channels: ${data.channels}
  val_path: ${data.val_path}
  val_fraction: ${data.val_fraction}
  seed: ${seed}
val: {<<: *source, split: val}  # the held-out part
predict: {<<: *source, split: predict}  # all of data.path
batch_size: 32  # samples in one optimizer step
