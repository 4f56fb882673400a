# The timeouts of config.yaml, unchanged.
