"""Turns `model.name` into an existing module, its stored tensors and its tokenizer or image processor."""
