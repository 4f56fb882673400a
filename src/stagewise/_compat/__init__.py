"""Every use of a private part of torch, Hydra or transformers. tests/_compat/test_compat.py fails when one changes."""
