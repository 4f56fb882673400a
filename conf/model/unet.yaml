# A U-Net: a class or numbers for each pixel. `_inputs_` makes its skip connections, which may cross any cut.
widths: [16, 32, 64, 128]  # channels at full size, a half, a quarter and an eighth
layers:  # three steps down, three up, and the head
  stem:
    _target_: stagewise.models.unet.Down
    channels: ${from_data:channels}
    width: ${model.widths[0]}
    pool: false
  down1:
    _target_: stagewise.models.unet.Down
    channels: ${model.widths[0]}
    width: ${model.widths[1]}
  down2:
    _target_: stagewise.models.unet.Down
    channels: ${model.widths[1]}
    width: ${model.widths[2]}
  bottom:
    _target_: stagewise.models.unet.Down
    channels: ${model.widths[2]}
    width: ${model.widths[3]}
  up2:
    _target_: stagewise.models.unet.Up
    _inputs_: [bottom, down2]
    channels: ${model.widths[3]}
    width: ${model.widths[2]}
  up1:
    _target_: stagewise.models.unet.Up
    _inputs_: [up2, down1]
    channels: ${model.widths[2]}
    width: ${model.widths[1]}
  up0:
    _target_: stagewise.models.unet.Up
    _inputs_: [up1, stem]
    channels: ${model.widths[1]}
    width: ${model.widths[0]}
  head:
    _target_: stagewise.models.unet.Head
    width: ${model.widths[0]}
    outputs: ${from_data:pixel_outputs}
    classes: ${from_data:pixel_classes}
loss: {_target_: stagewise.models.loss.SupervisedLoss}  # cross-entropy for classes, squared error for numbers
