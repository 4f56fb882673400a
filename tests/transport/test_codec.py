"""The wire format and compression."""

import json
import struct

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from stagewise import StagewiseError
from stagewise.common.tree import flatten
from stagewise.transport.codec import MalformedMessage, decode, encode

DTYPES = [
    torch.float32,
    torch.float64,
    torch.float16,
    torch.bfloat16,
    torch.int64,
    torch.uint8,
    torch.bool,
    torch.cfloat,
]


@st.composite
def tensors(draw):
    shape = draw(st.lists(st.integers(0, 4), max_size=3))
    tensor = (torch.randn(shape, generator=torch.Generator().manual_seed(draw(st.integers(0, 9)))) * 9).abs()
    tensor = tensor.to(draw(st.sampled_from(DTYPES)))
    tensor = tensor.transpose(0, -1) if draw(st.booleans()) else tensor
    return tensor.requires_grad_(tensor.is_floating_point() and draw(st.booleans()))


plain = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=5)
values = st.recursive(
    plain | tensors(),
    lambda inner: st.lists(inner, max_size=3) | st.tuples(inner, inner) | st.dictionaries(plain, inner, max_size=3),
    max_leaves=8,
)


@given(values)
def test_values_arrive_as_they_left(value):
    key, arrived = decode(encode("key", value))
    (skeleton, sent), (arrived_skeleton, got) = flatten(value), flatten(arrived)
    assert (key, json.dumps(arrived_skeleton)) == ("key", json.dumps(skeleton))
    torch.testing.assert_close(got, sent, rtol=0, atol=0)
    assert [tensor.requires_grad for tensor in got] == [tensor.requires_grad for tensor in sent]


def test_the_bytes_are_fixed():
    header = b'["k",["tensor",0],[["int16",[2],false,"none"]]]'
    expected = (b"SW\x01\x00" + struct.pack("<IQ", len(header), 68) + header).ljust(64, b"\0") + b"\x01\x00\x00\x01"
    assert encode("k", torch.tensor([1, 256], dtype=torch.int16)).tobytes() == expected


def test_a_view_does_not_send_its_storage():
    assert len(encode("k", torch.zeros(100_000)[:4])) < 200


def test_what_cannot_be_sent_is_refused():
    deep = []
    for _ in range(40):
        deep = [deep]
    for value in (object(), deep, torch.eye(2).to_sparse()):
        with pytest.raises(StagewiseError):
            encode("k", value)


def forged(header, body=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    rest = text + (bytes(-(16 + len(text)) % 64) + body if body else b"")
    return np.frombuffer(bytearray(b"SW\x01\x00" + struct.pack("<IQ", len(text), 16 + len(rest)) + rest), np.uint8)


@pytest.mark.parametrize(
    "message",
    [
        forged(["k", ["tensor", 0], [["float32", [1 << 30], False, "none"]]], b"1234"),
        forged(["k", ["tensor", 0], [["float32", [1 << 62, 1 << 62, 0], False, "none"]]]),
        forged(["k", ["tensor", 0], [["float32", [-1], False, "none"]]], b"1234"),
        forged(["k", ["tensor", 0], [["int32", [1], True, "none"]]], b"1234"),
        forged(["k", ["tensor", 5], []]),
        forged(["k", ["record", "os", "system", ["a"]], []]),
        forged(b'["k",' + b'["list",' * 40 + b"1" + b"]" * 40 + b",[]]"),
        forged(b"[" * 100_000),
        np.frombuffer(bytearray(b"SW\x02\x00\x00\x00\x00\x00"), np.uint8),
        np.frombuffer(bytearray(b"\x80\x04cos\nsystem\n."), np.uint8),
    ],
)
def test_forged_messages_are_refused(message):
    with pytest.raises(MalformedMessage):
        decode(message)


def decodes_or_refuses(message):
    try:
        _, value = decode(message)
    except MalformedMessage:
        return True
    return sum(tensor.nbytes for tensor in flatten(value)[1]) <= 8 * len(message)


@settings(max_examples=300)
@given(
    values,
    st.lists(st.tuples(st.integers(0, 150), st.sampled_from(b'0123456789-[]",:e.\x00\xff')), max_size=4),
    st.integers(0, 8),
)
def test_fuzzed_bytes(value, changes, cut):
    message = encode("k", value)
    for place, byte in changes:
        message[place % len(message)] = byte
    assert decodes_or_refuses(message[: len(message) - cut * (cut > 6)])


junk = st.recursive(
    plain | st.sampled_from(["tensor", "dict", "record", "list", "float32", "bool", "none", "int8", 0, 1]),
    lambda inner: st.lists(inner, max_size=5),
    max_leaves=12,
)
entries = st.tuples(
    st.sampled_from(["float32", "bool", "float16"]) | junk,
    st.lists(st.integers(0, 2), max_size=2) | junk,
    st.booleans(),
    st.sampled_from(["none", "int8", "bf16"]) | junk,
)


@settings(max_examples=300)
@given(junk, st.lists(entries, max_size=2), st.binary(max_size=8))
def test_fuzzed_headers(skeleton, listed, body):
    assert decodes_or_refuses(forged(["k", skeleton, listed], body))


@pytest.mark.parametrize(("method", "ratio", "error"), [("bf16", 0.51, 1 / 256), ("int8", 0.27, 1 / 250)])
def test_compression_is_small_and_close_in_each_block(method, ratio, error):
    scales = torch.logspace(-30, 30, 100)[:, None]
    tensor = (torch.randn(100, 128) * scales).flatten()[:-5]
    message = encode("k", tensor, method)
    assert len(message) < ratio * tensor.nbytes
    gap = torch.nn.functional.pad((decode(message)[1] - tensor).abs(), (0, 5)).view(100, 128)
    assert (gap.amax(1) <= error * torch.nn.functional.pad(tensor, (0, 5)).view(100, 128).abs().amax(1)).all()


@pytest.mark.parametrize("method", ["bf16", "int8"])
def test_compression_leaves_awkward_tensors_whole(method):
    limits = torch.finfo(torch.float32)
    awkward = [
        torch.empty(0, 3),
        torch.zeros(300),
        torch.arange(300) + 2**40,
        torch.arange(300) % 3 == 0,
        torch.full((300,), 1e300, dtype=torch.float64),
        *(torch.tensor([1.001] * 299 + [odd]) for odd in (limits.max, limits.min, float("inf"), float("nan"))),
    ]
    torch.testing.assert_close(decode(encode("k", awkward, method))[1], awkward, rtol=0, atol=0, equal_nan=True)
    assert decode(encode("k", torch.full((300,), 1e-44), method))[1].abs().max() <= 1e-37
