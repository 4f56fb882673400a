"""The contract of every backend, and the resumable session under gRPC."""

import contextlib
import itertools
import multiprocessing
import tempfile
import threading
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import stagewise
from stagewise import StagewiseError
from stagewise.config.spec import make_spec
from stagewise.messages.wire import unpack
from stagewise.net.channel import ChannelClosed
from stagewise.net.keys import create_key_file, read_key_file
from stagewise.net.secure import SecureListener, dial
from stagewise.net.session import CHUNK, CHUNK_BYTES, HEADER, WINDOW_CHUNKS, Session
from stagewise.net.tls import Credentials
from stagewise.net.unix import PrivateListener, dial_privately

from support.link_worker import keep_contract, play_every_schedule, sum_and_broadcast
from support.needs import long
from support.runs import compose, losses, read_json, wait_until


@pytest.mark.parametrize(
    ("backend", "check"),
    [
        *((backend, keep_contract) for backend in ("rpc", "gloo", "grpc", "nccl")),
        ("grpc", sum_and_broadcast),
        long("gloo", sum_and_broadcast),
        long("nccl", play_every_schedule),
    ],
)
def test_contract(tmp_path, backend, check):
    spec = make_spec(stagewise.compose([f"backend={backend}"]))
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch"])
    ends = [context.Process(target=check, args=(rank, spec, tmp_path), daemon=True) for rank in range(3)]
    for end in ends:
        end.start()
    try:
        wait_until(lambda: all(end.exitcode == 0 for end in ends) or any(end.exitcode for end in ends))
        assert [end.exitcode for end in ends] == [0, 0, 0]
    finally:
        for end in ends:
            end.kill()


@pytest.mark.parametrize(
    ("backend", "method", "ratio"), [("rpc", "bf16", 0.6), long("gloo", "int8", 0.4), ("grpc", "int8", 0.4)]
)
def test_compression_shrinks_both_directions(tmp_path, backend, method, ratio):
    def run(name, *overrides):
        base = ["model.depth=2", "trainer.steps=3", "trainer.microbatches=2", "data.val=null", f"backend={backend}"]
        stagewise.train(stagewise.compose([*base, *overrides]), tmp_path / name)
        return [worker["bytes_sent"] for worker in read_json(tmp_path / name, "summary.json")["workers"]]

    plain, small = run("plain"), run("small", f"backend.compression={method}")
    assert all(after < ratio * before for before, after in zip(plain, small, strict=True))
    assert losses(tmp_path / "small") == pytest.approx(losses(tmp_path / "plain"), abs=0.02)


def test_a_torch_that_deprecates_rpc_gets_one_line(tmp_path, capfd):
    stagewise.train(compose(tmp_path, "trainer.steps=1", "backend=rpc"), tmp_path / "run")
    said = capfd.readouterr().err.splitlines()
    if torch.__version__ >= "2.16":  # `make test-newest`
        assert len(said) == 1 and all(word in said[0] for word in ("deprecates RPC", "gloo", "grpc", "nccl"))
    else:
        assert said == []


def test_too_few_ports_are_explained():
    first, second = (SecureListener(Credentials(b"key"), "worker-1", print) for _ in range(2))
    with contextlib.closing(first):
        port = first.open(["127.0.0.1"], [0])
        with pytest.raises(StagewiseError, match=rf"cannot listen on port {port}.*backend\.ports"):
            second.open(["127.0.0.1"], [port])


@pytest.mark.long
def test_a_port_that_keeps_refusing_is_a_death_and_no_silence():
    listener = SecureListener(credentials := Credentials(b"key"), "worker-1", print)
    channel = dial("127.0.0.1", listener.open(["127.0.0.1"], [0]), credentials, "worker-1", heartbeat=60, knocks=True)
    listener.close()
    with pytest.raises(ChannelClosed, match="its connection closed") as closed:
        channel.receive()
    assert not closed.value.silent


def test_a_port_that_grpc_cannot_bind_is_given_up():
    listener = SecureListener(credentials := Credentials(b"key"), "worker-1", print)
    credentials.certificate = b"no certificate"  # gRPC then refuses every port, though plain sockets find them free
    with pytest.raises(StagewiseError, match=r"gRPC cannot listen on 127\.0\.0\.1"):
        listener.open(["127.0.0.1"], [0])


def test_a_private_socket_fits_any_temporary_folder_and_leaves_nothing(tmp_path, monkeypatch):
    (deep := tmp_path / ("long" * 30)).mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(deep))
    with contextlib.closing(PrivateListener(1)) as listener:
        folder = Path(listener.path).parent
        assert folder.stat().st_mode & 0o777 == 0o700
        folder.chmod(0o777)
        assert dial_privately(listener.path) is None  # anyone could have put that socket there
        folder.chmod(0o700)
        with dial_privately(listener.path) as dialled, listener.accept() as accepted:
            dialled.sendall(b"x")
            assert accepted.recv(1) == b"x"
    assert not folder.exists() and not list(deep.iterdir())


@given(
    st.lists(st.sampled_from([0, 1, CHUNK_BYTES, CHUNK_BYTES + 1, 3 * CHUNK_BYTES]), min_size=1, max_size=5),
    st.lists(st.tuples(st.integers(0, 6), st.integers(0, 3), st.booleans()), max_size=5),
)
def test_broken_connections_lose_and_repeat_nothing(sizes, connections):
    sender, receiver = Session(None, 0), Session(None, 0)
    messages = [bytes([number]) * size for number, size in enumerate(sizes)]
    for message in messages:
        sender.send(message)
    for delivered, lost, answered in [*connections, (20, 0, True)]:
        for frame in list(itertools.islice(sender.new_connection(), delivered + lost))[:delivered]:
            receiver.accept(frame)
        if answered:
            sender.accept(next(receiver.new_connection()))
    receiver.end(ChannelClosed())
    assert [receiver.receive() for _ in messages] == messages
    with pytest.raises(ChannelClosed):
        receiver.receive()


def test_a_sender_waits_for_acknowledgements():
    sender, receiver = Session(None, 0), Session(None, 0)
    sending = threading.Thread(target=sender.send, args=(bytes(CHUNK_BYTES * (WINDOW_CHUNKS + 1)),), daemon=True)
    sending.start()
    chunks = (frame for frame in sender.new_connection() if frame[0] == CHUNK)
    for frame in itertools.islice(chunks, WINDOW_CHUNKS):
        receiver.accept(frame)
    assert sending.is_alive()
    sender.accept(next(receiver.new_connection()))
    receiver.accept(next(chunks))
    assert len(receiver.receive()) == CHUNK_BYTES * (WINDOW_CHUNKS + 1)


def test_an_oversized_message_ends_the_session():
    session = Session(None, 0)
    session.accept(HEADER.pack(CHUNK, 0, 0, 1 << 60) + bytes(CHUNK_BYTES))
    with pytest.raises(ChannelClosed, match="over the limit"):
        session.receive()


small = st.integers(0, 3)


@given(
    st.lists(
        st.binary(max_size=40)
        | st.builds(lambda *f: HEADER.pack(*f[:4]) + f[4], small, small, small, small, st.binary(max_size=3))
    )
)
def test_fuzzed_frames_and_control_messages(frames):
    session = Session(None, 0)
    for frame in frames:
        session.accept(frame)
        with pytest.raises(ChannelClosed):
            unpack(frame)
    session.end(ChannelClosed())
    with pytest.raises(ChannelClosed):
        for _ in range(len(frames) + 1):
            assert len(session.receive()) <= 3


def test_a_key_file_survives_editors_but_not_truncation(tmp_path):
    file = tmp_path / "key"
    assert create_key_file(str(file)) and not create_key_file(str(file))
    assert file.stat().st_mode & 0o777 == 0o600
    key, text = read_key_file(str(file)), file.read_text()
    for encoding in ("utf-8-sig", "utf-16"):
        file.write_bytes(text.replace("\n", "\r\n").encode(encoding))
        assert read_key_file(str(file)) == key
    file.write_text(text[:-5])
    with pytest.raises(StagewiseError, match="not a whole stagewise key") as refusal:
        read_key_file(str(file))
    assert text[20:40] not in str(refusal.value)
