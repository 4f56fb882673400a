_target_: torch.optim.AdamW  # any torch.optim class; the other keys are its arguments
lr: ${oc.select:objective.adamw_lr.${adapter.kind},${model.adamw_lr}}  # 0.002; 5e-5 for model=huggingface; 2e-4 for adapter=lora; less for dpo and grpo
weight_decay: 0.01  # decoupled weight decay
