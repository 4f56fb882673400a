# A convolutional classifier (or regressor) that takes its channels, image size and outputs from the data.
narrow: 32  # channels of the early convolutions
wide: 64  # channels of the later ones
depth: 1  # convolutions at each of the two smaller sizes, beside those that pool
features: 128  # size of the dense layer
dropout: 0.0  # before the dense layer
layers:  # stem, early.0, widen, late.0, dense, head
  stem:
    _target_: stagewise.models.convnet.Conv
    channels: ${from_data:channels}
    width: ${model.narrow}
    pool: true
  early:
    _target_: stagewise.models.convnet.Conv
    _repeat_: ${model.depth}
    channels: ${model.narrow}
    width: ${model.narrow}
  widen:
    _target_: stagewise.models.convnet.Conv
    channels: ${model.narrow}
    width: ${model.wide}
    pool: true
  late:
    _target_: stagewise.models.convnet.Conv
    _repeat_: ${model.depth}
    channels: ${model.wide}
    width: ${model.wide}
  dense:
    _target_: stagewise.models.convnet.Dense
    channels: ${model.wide}
    image_height: ${from_data:image_height}
    image_width: ${from_data:image_width}
    features: ${model.features}
    dropout: ${model.dropout}
  head:
    _target_: torch.nn.Linear
    in_features: ${model.features}
    out_features: ${from_data:head_outputs}
loss: {_target_: stagewise.models.loss.SupervisedLoss}  # cross-entropy for classes, squared error for numbers
