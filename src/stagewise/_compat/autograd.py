"""Autograd state that torch has no public way to read."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def version_of(tensor: Tensor) -> int:
    """Return the tensor's version counter, which rises with each in-place change."""
    return tensor._version


def has_gradient_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def gradient_hooks_of(tensor: Tensor) -> tuple[dict[Any, Any], dict[Any, Any]]:
    """Return the live tables of `register_hook` and `register_post_accumulate_grad_hook`, which autograd reads."""
    return tensor._backward_hooks or {}, tensor._post_accumulate_grad_hooks or {}


def is_in_backward() -> bool:
    """Return whether a backward pass is running. That includes the forward passes that it computes again."""
    return torch._C._current_graph_task_id() != -1


def saving_hooks() -> object:
    """Return the hooks of the innermost activation checkpoint or `saved_tensors_hooks`, or None outside them."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """Return `function.apply` without its preparations for functorch, which cost as much as the call."""
    return vars(torch._C._FunctionBase)["apply"].__get__(None, function)


def is_transformed() -> bool:
    """Return whether a functorch transform, such as vmap, is running."""
    return torch._C._are_functorch_transforms_active()
