"""Shared prefixes against padded batches, in loss and gradients, and what the packer promises of its trees."""

import copy
import functools

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from stagewise.data import prefix_tree, tree_packing
from stagewise.data.flat import IGNORED
from stagewise.data.tree_packing import Packer
from stagewise.huggingface.head import Head
from stagewise.huggingface.packed import pack_model
from stagewise.model.carried import Carried
from stagewise.planning.schedule import backward_order

from support.families import FAMILIES, VOCABULARY

ANY = 10**6
PIECES = st.lists(st.lists(st.integers(1, 4), min_size=1, max_size=6), min_size=3, max_size=3)


@st.composite
def batches(draw):
    """Sequences that are strung from a few pieces, so that they branch, repeat and contain each other."""
    pieces, sequences, labels = draw(PIECES), [], []
    for _ in range(2 * draw(st.integers(1, 4))):
        chosen = draw(st.lists(st.sampled_from(pieces), min_size=1, max_size=4))
        tokens = torch.tensor([token for piece in chosen for token in piece] + [draw(st.integers(1, 4))])
        sequences.append(tokens[:-1])
        labels.append(
            tokens[1:].masked_fill(torch.arange(len(tokens) - 1) < draw(st.integers(0, len(tokens) - 2)), IGNORED)
        )
    return sequences, labels


@pytest.fixture(autouse=True)
def short_trunks(monkeypatch):
    monkeypatch.setattr(prefix_tree, "_WORTH_A_TRUNK", 1)
    monkeypatch.setattr(tree_packing, "_SHORTEST_PIECE", 2)
    yield
    torch.backends.cuda.enable_cudnn_sdp(True)


@functools.cache
def plain_and_packed(family):
    changes = {"initializer_range": 0.5} | {
        "llama": {"num_key_value_heads": 1},
        "gemma2": {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0},
    }.get(family, {})
    config = transformers.AutoConfig.for_model(family, **FAMILIES["causal_lm"][family] | changes)
    torch.manual_seed(0)
    plain = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    pack_model(packed := copy.deepcopy(plain))
    return plain, packed


def shares_of(packed, replicas):
    return [share for share in torch.arange(len(packed.inputs)).tensor_split(replicas) if len(share)]


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2"])
@settings(max_examples=25)
@given(batches(), st.integers(1, 5), st.integers(1, 2), st.sampled_from([1, 2]), st.sampled_from([ANY, ANY, 9]))
def test_loss_and_gradients_are_those_of_a_padded_batch(family, batch, count, replicas, together, limit):
    (plain, model), (sequences, labels) = plain_and_packed(family), batch
    plain.zero_grad(), model.zero_grad()
    mask = pad_sequence([torch.ones_like(tokens) for tokens in sequences], True)
    logits = plain(input_ids=pad_sequence(sequences, True), attention_mask=mask).logits
    expected = functional.cross_entropy(logits.flatten(0, 1), pad_sequence(labels, True, IGNORED).flatten())
    expected.backward()

    packed, head, loss = Packer(max(count, replicas), replicas, limit).pack(*batch, together), Head(model), 0.0
    total = sum(len(target["rows"]) for target in packed.target)
    for share in shares_of(packed, replicas):
        carried, passes = Carried(), []
        with carried.in_use():
            for place, number in enumerate(share):
                with carried.collecting(place < packed.held) as left:
                    hidden, target = model(**packed.inputs[number]), packed.target[number]
                passes.append((left, -head.log_probs(hidden, target["labels"])[target["rows"]].sum() / total))
        for left, part in (passes[place] for place in backward_order(range(len(share)), packed.held)):
            roots = left.roots() + [(part, None)] * part.requires_grad
            torch.autograd.backward([root for root, _ in roots], [gradient for _, gradient in roots])
            loss += part.item()
    assert loss == pytest.approx(expected.item(), rel=1e-5)
    found, wanted = ({name: own.grad for name, own in each.named_parameters()} for each in (model, plain))
    torch.testing.assert_close(found, wanted, atol=1e-4 * max(own.abs().max() for own in wanted.values()), rtol=0)


@settings(max_examples=100)
@given(batches(), st.integers(1, 6), st.permutations(range(VOCABULARY)))
def test_the_shape_tells_nothing_of_the_tokens_but_which_prefixes_are_equal(batch, count, renaming):
    sequences, labels = batch
    renamed = [torch.tensor(renaming)[tokens] for tokens in sequences]
    one, other = (Packer(count, 1, ANY).pack(tokens, labels).inputs for tokens in (sequences, renamed))
    assert [input["spans"].tolist() for input in one] == [input["spans"].tolist() for input in other]


@settings(max_examples=100)
@given(batches(), st.integers(1, 6))
def test_a_pair_is_scored_in_one_micro_batch_and_the_trunk_stays_small(batch, count):
    packed, lengths = Packer(count, 1, ANY).pack(*batch, together=2), list(map(len, batch[0]))
    scored = [set(target["sequences"].tolist()) for target in packed.target]
    assert sorted(number for numbers in scored for number in numbers) == list(range(len(lengths)))
    assert all(number ^ 1 in numbers for numbers in scored for number in numbers)
    tokens = [input["input_ids"].numel() for input in packed.inputs]
    assert min(tokens) > 0 and len(tokens) - packed.held <= count
    assert sum(tokens[: packed.held]) <= max(*lengths, sum(lengths) // count, 2 * max(lengths))


def tokens_computed(sequences, count, limit=ANY):
    packed = Packer(count, 1, limit).pack(sequences, sequences)
    return sum(input["input_ids"].numel() for input in packed.inputs), len(packed.inputs) - packed.held


def test_a_prefix_is_computed_once_however_many_micro_batches_need_it():
    def chat(system, own):
        return torch.cat([torch.full((300,), system), torch.full((100,), 10 + own)])

    for count in (1, 2, 8, 16):
        assert tokens_computed([chat(0, own) for own in range(16)], count) == (300 + 1600, count)
    mixed = [chat(own % 2, own) for own in range(16)]
    assert tokens_computed(mixed, 8) == (600 + 1600, 8)
    assert tokens_computed(mixed, 8, limit=399) == (6400, 8)
    # The trunk has no room for eight prompts, so each stays with its two chats.
    assert tokens_computed([chat(own % 8, own) for own in range(16)], 8) == (2400 + 1600, 8)


def test_the_ends_are_short_and_the_middle_no_longer_than_it_would_be():
    chats = [torch.full((50,), number) for number in range(48)]
    inputs = Packer(8, 1, ANY, tapers=True).pack(chats, chats).inputs
    assert [input["input_ids"].numel() for input in inputs] == [100, 200, *[300] * 6, 200, 100]
