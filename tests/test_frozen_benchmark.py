import io
import socket

import numpy as np
from helpers import ROOT

from fade_flower.app.launch.guard import free_port
from fade_flower.fleet.folders import LOOPBACK


def test_the_relay_passes_on_and_counts_each_byte(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    from frozen import relay

    counts, port = io.StringIO(), free_port()
    with (
        socket.create_server((LOOPBACK, 0)) as server,
        relay(port, server.getsockname()[1], counts),
        socket.create_connection((LOOPBACK, port)) as device,
    ):
        device.sendall(b"ask")
        with server.accept()[0] as served:
            assert served.recv(3, socket.MSG_WAITALL) == b"ask"
            served.sendall(bytes(5000))
            assert device.recv(5000, socket.MSG_WAITALL) == bytes(5000)
    assert np.loadtxt(counts.getvalue().splitlines())[:, 1:].sum(axis=0).tolist() == [5000, 3]
