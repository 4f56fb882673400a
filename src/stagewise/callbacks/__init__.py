"""What users subclass to watch or stop a run, and the callbacks that ship."""

from stagewise.callbacks.base import Callback, Run
from stagewise.callbacks.early_stopping import EarlyStopping
from stagewise.callbacks.tensorboard import TensorBoard
from stagewise.callbacks.trackers import MLflow, WandB

__all__ = ["Callback", "EarlyStopping", "MLflow", "Run", "TensorBoard", "WandB"]
