measure: true  # time the layers and links on the workers, and take the fastest cuts for partition.stages
