"""What users subclass to watch or stop a run, and the callbacks that ship."""

from stagewise.callbacks.base import Callback, Run
from stagewise.callbacks.early_stopping import EarlyStopping
from stagewise.callbacks.tensorboard import TensorBoard

__all__ = ["Callback", "EarlyStopping", "Run", "TensorBoard"]
