exact_match: {_target_: stagewise.metrics.ExactMatch}  # the share of a chat model's generated answers that equal the held-out ones
