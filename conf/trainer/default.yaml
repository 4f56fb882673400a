# The trainer keys of config.yaml, unchanged.
