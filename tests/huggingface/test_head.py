"""The loss of a packed model, against float64."""

from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional

from stagewise.huggingface.head import Head


@pytest.mark.parametrize("is_trained", [False, True])
def test_a_short_answer_has_as_exact_a_gradient_as_a_long_one(is_trained):
    torch.manual_seed(0)
    layer = torch.nn.Linear(576, 49152, bias=False).requires_grad_(is_trained)
    layer.weight.data.normal_(0, 0.1).add_(torch.randn(576) * 0.1)  # real embeddings have much in common
    config = SimpleNamespace(get_text_config=lambda: SimpleNamespace(vocab_size=49152))
    head = Head(SimpleNamespace(get_output_embeddings=lambda: layer, config=config))
    wide = layer.weight.detach().double()
    for count in range(1, 8):
        hidden, labels = (torch.randn(count, 576) * 2).requires_grad_(), torch.arange(count)
        loss = head(hidden, [{"labels": labels, "rows": labels}])
        exact = functional.cross_entropy(hidden.double() @ wide.T, labels)
        (found,), (expected,) = torch.autograd.grad(loss, hidden), torch.autograd.grad(exact, hidden)
        assert loss.item() == pytest.approx(exact.item(), rel=1e-5)
        assert (found - expected).norm() < 1e-5 * expected.norm(), count
