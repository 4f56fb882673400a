"""Each private part that `_compat` uses still does what it did. Run these before widening a version range."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from stagewise._compat import autograd, dispatch, dynamo, hydra, modules, pytree, tracing

aten = torch.ops.aten


def test_versions_hooks_and_bases():
    tensor = torch.ones(2)
    assert (autograd.version_of(tensor), autograd.version_of(tensor.add_(1))) == (0, 1)
    assert dispatch.base_of(tensor[:1]) is tensor and dispatch.base_of(tensor) is None
    for register in (torch.Tensor.register_hook, torch.Tensor.register_post_accumulate_grad_hook):
        parameter = nn.Parameter(torch.ones(1))
        assert not autograd.has_gradient_hooks(parameter)
        register(parameter, print)
        assert autograd.has_gradient_hooks(parameter)


def test_transforms_are_noticed():
    seen = []

    def look(x):
        seen.append((autograd.is_transformed(), autograd.saving_hooks() is not None))
        return x

    look(None)
    torch.vmap(look)(torch.ones(1))
    checkpoint(look, torch.ones(1), use_reentrant=False)
    assert seen == [(False, False), (True, False), (False, True)]


def test_a_bare_apply_has_its_backward_pass():
    class Triple(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x.clone())
        backward = staticmethod(lambda _, gradient: 3 * gradient)

    x = torch.ones((), requires_grad=True)
    autograd.bare_apply(Triple)(x).backward()
    assert x.grad == 3


def test_operations_are_watched_and_described():
    seen = []

    class Watch(dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    with Watch():
        torch.ones(1)
        with dispatch.bypassing_modes():
            torch.zeros(1)
    assert seen == [aten.ones.default]
    assert dispatch.named_arguments(aten.add_.Tensor, (1, 2), {}) == {"self": 1, "other": 2, "alpha": 1}
    assert dispatch.written_names(aten.add_.Tensor) == ["self"] and dispatch.returns_something(aten.add_.Tensor)
    assert dispatch.makes_tensors_on_a_device(aten.ones.default)


def test_the_tables_of_a_module():
    model = nn.Sequential(norm := nn.BatchNorm2d(2))
    assert modules.children_of(model) == {"0": norm} and modules.buffers_of(norm)["running_var"] is norm.running_var
    assert modules.is_batch_norm(norm) and modules.is_instance_norm(nn.InstanceNorm1d(2))
    assert not modules.has_hooks(model)
    model.register_full_backward_hook(print)
    assert modules.has_hooks(model)


def test_exporting_is_feigned_and_suspended():
    def flags():
        return {torch.compiler.is_compiling(), torch.compiler.is_exporting()}

    with tracing.seeming_to_export(True):
        with tracing.seeming_to_export(False):
            assert flags() == {False}
        assert flags() == {True}
    assert flags() == {False}


def test_trees():
    assert pytree.tree_leaves(pytree.tree_map_only(int, str, {"a": [1, (2.0,)]})) == ["1", 2.0]


def test_dynamo():
    dynamo.load_dynamo()
    with torch._dynamo.config.patch(recompile_limit=8, accumulated_recompile_limit=8):
        dynamo.allow_recompiling(9)
        assert torch._dynamo.config.recompile_limit == 9
    assert dynamo.is_compile_error(torch._dynamo.exc.ResetRequired()) and not dynamo.is_compile_error(RuntimeError())


def test_hydras_flags_and_search_path():
    arguments = hydra.get_args_parser().parse_args(["-m", "--config-dir", "mine", "a=1"])
    assert (arguments.multirun, arguments.config_dir, arguments.overrides) == (True, "mine", ["a=1"])
    assert "main" in [entry.provider for entry in hydra.create_config_search_path("pkg://stagewise.conf").get_path()]
