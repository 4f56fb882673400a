kind: gpipe  # all forward passes, then all backward passes
