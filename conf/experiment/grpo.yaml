# @package _global_
# Teaches a small chat model to answer in one sentence that names what was asked for. It downloads the model (270 MB).
defaults:
  - override /model: huggingface
  - override /adapter: lora
  - override /objective: grpo
  - override /data: lab_chats

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
objective:
  rewards: [stagewise.data.lab_chats.names_the_thing, stagewise.data.lab_chats.is_one_sentence]
data:
  batch_size: 3
generate:
  max_new_tokens: 16
optimizer:
  lr: 0.0005  # high, since the steps are few
trainer:
  steps: 8
