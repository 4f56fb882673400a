# Conversations for a language model: messages, ShareGPT, Alpaca, prompt and completion, plain text, pairs or prompts.
path: null  # a JSONL, JSON, Parquet or Arrow file, a folder of them, or a list of those
weights: null  # for a list: each path's share of the rows that are trained on, as [3,1]. Default: each row once
columns: null  # our name for a key, and the file's, as {prompt: question, completion: answer}
ignore_columns: []  # keys of a row or of a message to leave out
template: null  # a Jinja file that replaces the model's chat template
template_kwargs: null  # values for the template's variables, as {enable_thinking: false}
length: 2048  # the most tokens in a chat, or the model's own limit if that is lower; longer chats are cut short
train_on: assistant  # the tokens that the loss covers: assistant (the answers) or all
encoding: null  # as cp1251. Default: UTF-8, UTF-16 or Windows-1252, whichever fits
val_path: null  # separate validation data, used whole. Default: a seeded part of data.path
val_fraction: 0.1  # the share that is held out when there is no separate validation data
train: &source  # what is not held out
  _target_: stagewise.data.chat.chat
  split: train
  path: ${data.path}
  weights: ${data.weights}
  columns: ${data.columns}
  ignore_columns: ${data.ignore_columns}
  template: ${data.template}
  template_kwargs: ${data.template_kwargs}
  length: ${data.length}
  train_on: ${data.train_on}
  encoding: ${data.encoding}
  val_path: ${data.val_path}
  val_fraction: ${data.val_fraction}
  seed: ${seed}
val: {<<: *source, split: val}  # the held-out part
predict: {<<: *source, split: predict}  # all of data.path
batch_size: 16  # chats, pairs or prompts in one optimizer step
