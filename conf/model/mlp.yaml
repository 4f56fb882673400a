# A multi-layer perceptron that takes its input width and its outputs from the data.
width: 256  # size of the hidden layers
depth: 6  # hidden layers between the first and the last
dropout: 0.0  # after each hidden layer
layers:  # first, hidden.0 ... hidden.5, head
  first:
    _target_: stagewise.models.mlp.First
    features: ${from_data:features}
    vocabulary: ${from_data:vocabulary,null}
    width: ${model.width}
  hidden:
    _target_: stagewise.models.mlp.Hidden
    _repeat_: ${model.depth}
    width: ${model.width}
    dropout: ${model.dropout}
  head:
    _target_: torch.nn.Linear
    in_features: ${model.width}
    out_features: ${from_data:head_outputs}
loss: {_target_: stagewise.models.loss.SupervisedLoss}  # cross-entropy for classes, squared error for numbers
