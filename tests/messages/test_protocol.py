"""Control messages arrive as they were sent, or are refused at once."""

import json
import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st

import stagewise
from stagewise.config.spec import make_spec
from stagewise.messages import protocol
from stagewise.messages.protocol import ProtocolError
from stagewise.messages.wire import pack, unpack
from stagewise.planning.plan import Edge, Plan, StagePlan
from stagewise.storage.resolved_model import ResolvedModel
from stagewise.storage.tensor_files import StoredTensor


def framed(blob=b"", **fields):
    header = json.dumps(fields).encode()
    return struct.pack("!I", len(header)) + header + blob


def test_nested_messages_keep_their_types():
    plan = Plan((StagePlan(0, 0, ("a",)), StagePlan(1, 1, ("b",))), (Edge(0, 1, ("a",)),), (), "1f1b", None)
    spec = make_spec(stagewise.compose([]))
    model = ResolvedModel(**vars(spec.model), packed=True)
    stored = {"w": StoredTensor("f", "F32", [2], 8, 8)}
    for message in (
        protocol.Connect(
            1,
            spec,
            model,
            plan,
            2,
            protocol.Kernels(onednn=True),
            [["cpu"]],
            "::1",
            "lo",
            "why",
            {3: ("vm", 22)},
            [1],
            b"key",
        ),
        protocol.RunAction(0, stored, protocol.TrainingState(step=3, loss=0.5), False, None, None),
        protocol.Probed({2: "refused"}, rank=1),
    ):
        assert unpack(pack(message)) == message


@given(st.text(), st.binary(), st.integers(0, 2**40))
def test_text_and_bytes_survive(key, blob, number):
    assert unpack(pack(message := protocol.Post(key, blob, number=number))) == message


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (framed(kind="spwan", rank=1), "unknown message 'spwan'"),
        (framed(kind="answer"), "unknown message 'answer'"),
        (framed(kind="spawn"), "rank is missing"),
        (framed(kind="spawn", rank="one"), "rank=one is not allowed"),
        (framed(kind="spawn", rank=-1), "rank=-1 is not allowed"),
        (framed(kind="spawn", rank=1, colour=2), "colour=2 is not a known key"),
        (framed(b"more", kind="spawn", rank=1), "blob"),
        (framed(kind="probe", targets={"one": ["a", 1]}, watch=True), "targets"),
        (framed(kind="probe", targets={"1": ["a"]}, watch=True), "targets.1"),
        (framed(rank=1), "does not speak"),
    ],
)
def test_malformed_messages_are_named(data, words):
    with pytest.raises(ProtocolError, match=words):
        unpack(data)


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner, max_size=3),
    max_leaves=6,
)


@given(st.sampled_from(sorted(protocol.KINDS)), st.data())
def test_any_fields_give_a_message_or_a_protocol_error(kind, data):
    names = [name for name in protocol.KINDS[kind].__dataclass_fields__ if name != "blob"]
    try:
        message = unpack(framed(kind=kind, **{name: data.draw(JSON) for name in names}))
    except ProtocolError:
        return
    assert type(message) in (protocol.KINDS[kind], protocol.OtherVersion)


def test_the_greeting_of_release_0_1_0_is_known_for_what_it_is():
    hello = framed(kind="hello", token="manual/None", version="0.1.0", rank=1, name="n2", cores=2, identity="x")
    assert unpack(hello) == protocol.OtherVersion("0.1.0", "manual/None", 1)
    assert unpack(framed(kind="refused", version="0.1.0")).version == "0.1.0"
