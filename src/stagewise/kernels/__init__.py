"""How the weight of a linear layer is held and multiplied. Every layer that is rerouted ends up in `linear.linear`."""
