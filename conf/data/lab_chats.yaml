# Made-up chats about where a lab keeps its instruments. They are generated, so nothing is downloaded.
# Under objective=dpo they are pairs, and under objective=grpo prompts.
path: null  # for action=generate: a file of prompts
train: {_target_: stagewise.data.lab_chats.lab_chats, split: train, path: "${data.path}"}  # 640 chats
val: {_target_: stagewise.data.lab_chats.lab_chats, split: val, path: "${data.path}"}  # 32 others, which ask in other words
predict: {_target_: stagewise.data.lab_chats.lab_chats, split: val, path: "${data.path}"}  # the same
batch_size: 16  # chats in one optimizer step
