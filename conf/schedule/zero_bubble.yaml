kind: zero_bubble  # send input gradients first, and compute weight gradients later, merged
