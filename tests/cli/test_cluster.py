import os
import socket

import pytest

from fade_flower import FadeError
from fade_flower.app.launch import cluster
from fade_flower.app.launch.cluster import Machine, federation_config
from fade_flower.app.launch.runtimes import STAY_LOCAL, needs_ray
from fade_flower.federation.settings import Settings


@pytest.mark.parametrize(
    ("cores", "gpus", "nodes", "address", "expected"),
    [
        (4, 0, None, "", False),
        (5, 0, None, "", True),
        (16, 1, None, "", False),
        (16, 2, None, "", True),
        (16, 0, 1, "local", False),
        (1, 0, 2, "", True),
        (1, 0, 1, "head:6379", True),
    ],
)
def test_ray_is_taken_for_several_nodes_or_a_cluster(
    monkeypatch, cores, gpus, nodes, address, expected
):
    monkeypatch.setattr("torch.get_num_threads", lambda: cores)
    monkeypatch.setattr("torch.cuda.device_count", lambda: gpus)
    monkeypatch.setenv("RAY_ADDRESS", address)
    assert needs_ray(Settings.read({}), nodes) == expected


@pytest.mark.parametrize(
    ("machines", "nodes", "expected"),
    [
        ([(2, 0)], None, (1, 2, 0)),
        ([(16, 0)], None, (4, 4, 0)),
        ([(16, 2)], None, (2, 8, 1)),
        ([(2, 1)], 4, (4, 1, 0.25)),
        ([(64, 0)], None, (10, 6, 0)),
        ([(8, 0), (4, 0)], None, (3, 4, 0)),
        ([(4, 0), (32, 4), (12, 2)], None, (6, 6, 1)),
    ],
)
def test_nodes_share_the_cores_and_gpus(machines, nodes, expected):
    machines = [Machine(*each) for each in machines]
    words = federation_config(machines, nodes=nodes, cohort=10, starts_ray=False).split()
    assert tuple(float(word.partition("=")[2]) for word in words) == expected


@pytest.mark.slow
def test_a_cluster_that_does_not_answer_is_named(monkeypatch, tmp_path):
    monkeypatch.setattr(cluster, "SECONDS_TO_CONNECT", 2)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        with pytest.raises(FadeError, match=f"no Ray cluster answers at {address}"):
            cluster.survey(
                os.environ | STAY_LOCAL | {"RAY_ADDRESS": address, "HOME": str(tmp_path)}
            )
