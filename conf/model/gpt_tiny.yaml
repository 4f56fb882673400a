# A byte-level transformer, deep enough for 8 stages.
width: 64  # size of a token's vector
heads: 4  # attention heads; must divide width
depth: 8  # number of blocks
dropout: 0.0  # after attention and after the feed-forward part
layers:  # embed, block.0 ... block.7, head
  embed:
    _target_: stagewise.models.gpt.Embed
    vocabulary: ${from_data:vocabulary}
    length: ${from_data:length}
    width: ${model.width}
  block:
    _target_: stagewise.models.gpt.Block
    _repeat_: ${model.depth}
    width: ${model.width}
    heads: ${model.heads}
    dropout: ${model.dropout}
  head:
    _target_: stagewise.models.gpt.Head
    width: ${model.width}
    vocabulary: ${from_data:vocabulary}
loss: {_target_: stagewise.models.loss.SupervisedLoss}  # cross-entropy of each next token
