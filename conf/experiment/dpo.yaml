# @package _global_
# Teaches a small chat model to prefer the right place for a lab's instruments. It downloads the model (270 MB).
defaults:
  - override /model: huggingface
  - override /adapter: lora
  - override /objective: dpo
  - override /data: lab_chats

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  batch_size: 12
optimizer:
  lr: 0.0007  # high, since the facts are new and the steps are few
trainer:
  steps: 15  # one pass over the pairs
