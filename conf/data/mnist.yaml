# MNIST: handwritten digits, 28x28 and grey.
path: ???  # the folder of the four IDX files, gzipped or not
download: false  # fetch the files that data.path lacks
url: https://ossci-datasets.s3.amazonaws.com/mnist  # where a download comes from
checksums:  # MD5 of each downloaded file
  train_images: f68b3c2dcbeaaa9fbdd348bbdeb94873
  train_labels: d53e105ee54ea40749a09fcbcd1e9432
  t10k_images: 9fb629c4189551a2d022fa330f9573f3
  t10k_labels: ec29112dd5afa0611ce80d1b7f02629c
classes: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]  # by label
train: &files  # the 60,000 training images
  _target_: stagewise.data.mnist.mnist
  split: train
  path: ${data.path}
  download: ${data.download}
  url: ${data.url}
  checksums: ${data.checksums}
  classes: ${data.classes}
val: {<<: *files, split: val}  # the 10,000 test images
batch_size: 128  # samples in one optimizer step
