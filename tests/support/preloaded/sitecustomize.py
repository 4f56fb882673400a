"""On the PYTHONPATH of the tests' commands: hands each new zygote over to the server in support/preloading.py."""

import os
import sys

_PROGRAM = " ".join(sys.orig_argv)

if "zygote_main import main" in _PROGRAM and (_ADDRESS := os.environ.get("STAGEWISE_TEST_SERVER")):
    import socket

    with socket.socket(socket.AF_UNIX) as _server:
        _server.connect(_ADDRESS)
        socket.send_fds(_server, [b"z"], [2, int(sys.orig_argv[-1])])
        os.close(int(sys.orig_argv[-1]))
        _server.recv(1)  # until the zygote has ended
    os._exit(0)
