"""One end of the contract that every backend keeps."""

import time

import torch

from stagewise.transport.link import Site, open_link

from support.runs import wait_until


class FolderBoard:
    def __init__(self, folder):
        self._folder = folder

    def post(self, key, value):
        draft = self._folder / f"draft-{time.monotonic_ns()}"
        draft.write_bytes(value)
        draft.rename(self._folder / key.encode().hex())
        return value

    def read(self, key):
        wait_until((self._folder / key.encode().hex()).exists)
        return (self._folder / key.encode().hex()).read_bytes()


def keep_contract(rank, spec, folder):
    torch.set_num_threads(1)
    board, peers = FolderBoard(folder), [peer for peer in range(3) if peer != rank]
    link = open_link(Site(rank, 3, peers, "127.0.0.1", "lo", spec.backend, spec.timeouts, board, b"k" * 32))

    def message(source, number):
        size = [0, 1, 3_000_000, 17, 70_000][number % 5]
        return {"tensor": torch.arange(size) * (source + 1), "number": number, "nothing": None}

    # All send everything before any receives: a send that blocked would hang here.
    for peer in peers:
        for number in range(20):
            value = message(rank, number)
            link.send(peer, f"m{number}", value)
            value["tensor"].zero_()
    for peer in peers:
        for number in reversed(range(20)):
            torch.testing.assert_close(link.receive(peer, f"m{number}"), message(peer, number))
        assert not link.ready(peer, "m0")
    assert link.bytes_sent > 2 * 4 * 3_000_000 * 8
    board.post(f"done{rank}", b"")
    for peer in peers:
        board.read(f"done{peer}")
    link.close()
