# Fashion-MNIST: Zalando's pictures of clothes, 28x28 and grey.
path: ???  # the folder of the four IDX files, gzipped or not
download: false  # fetch the files that data.path lacks
url: http://fashion-mnist.s3-website.eu-central-1.amazonaws.com  # where a download comes from
checksums:  # MD5 of each downloaded file
  train_images: 8d4fb7e6c68d591d4c3dfef9ec88bf0d
  train_labels: 25c81989df183df01b3e8a0aad5dffbe
  t10k_images: bef4ecab320f06d8554ea6380940ec79
  t10k_labels: bb300cfdad3c16e7a12a480ee83cd310
classes: [T-shirt/top, Trouser, Pullover, Dress, Coat, Sandal, Shirt, Sneaker, Bag, Ankle boot]  # by label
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
