# Direct preference optimization, on rows with `chosen` and `rejected`. data.batch_size counts pairs.
_target_: stagewise.llm.dpo.DPO  # as TRL's DPOTrainer
beta: 0.1  # how strongly the model is held to the one that the run starts from
loss: sigmoid  # sigmoid or ipo
adamw_lr: {none: 1.0e-6, lora: 1.0e-5}  # the default of optimizer.lr under optimizer=adamw, by the kind of adapter
