"""On a test VM's PYTHONPATH: records all that its server and workers receive, after decryption."""

import os

from stagewise.net.session import Session

_receive = Session.receive


def _recording(self):
    message = _receive(self)
    with open(os.environ["SPY_FILE"], "ab") as stream:
        stream.write(message)
    return message


Session.receive = _recording
