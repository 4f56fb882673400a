# @package _global_
# Group relative policy optimization, on rows with `prompt`. data.batch_size counts prompts.
objective:
  _target_: stagewise.llm.grpo.GRPO  # as TRL's GRPOTrainer
  rewards: ???  # functions as written for TRL, as [my_rewards.is_correct]; their values are summed
  generations: 8  # answers to each prompt, of up to generate.max_new_tokens tokens
  beta: 0.0  # the weight of the KL divergence from the model that the run starts from
  at_once: 32  # answers that are generated together; each needs a cache
  adamw_lr: {none: 1.0e-6, lora: 1.0e-5}  # the default of optimizer.lr under optimizer=adamw, by the kind of adapter
generate:
  temperature: 1.0  # answers must be drawn, so that a group's differ
