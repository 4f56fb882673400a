# Your own text, as a next-token task. Tokens are bytes unless the model has a tokenizer.
path: ???  # a file, or a folder of files
length: null  # tokens in a sample. Default: 64 bytes, or up to 512 of a pretrained model's tokens
pattern: "*"  # which files of a folder are read, as '*.txt'
encoding: null  # as cp1251. Default: UTF-8, UTF-16 or Windows-1252, whichever fits
val_path: null  # separate validation data, used whole. Default: a seeded part of data.path
val_fraction: 0.1  # the share that is held out when there is no separate validation data
train: &source  # what is not held out
  _target_: stagewise.data.text.text
  split: train
  path: ${data.path}
  length: ${data.length}
  pattern: ${data.pattern}
  encoding: ${data.encoding}
  val_path: ${data.val_path}
  val_fraction: ${data.val_fraction}
  seed: ${seed}
val: {<<: *source, split: val}  # the held-out part
predict: {<<: *source, split: predict}  # all of data.path
batch_size: 16  # samples in one optimizer step
