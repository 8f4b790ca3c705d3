"""A device that lacks software which a run needs is refused when it joins."""

import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from helpers import summary, tiny, train

from fade_flower import FadeError
from fade_flower.app.launch.local_grid import LocalGrid
from fade_flower.app.run_model.experiment import RunExperiment
from fade_flower.app.serving import client, host, readiness, software
from fade_flower.core.models.architecture import Architecture

RUN = {"num-clients": 3, "clients-per-round": 3, "split": "iid", "budgets": "full"}
DEVICES = [{"partition-id": number} for number in range(3)]
OWN = """
from torch import nn

def build(classes):
    import colorsys
    return [nn.Conv2d(1, 2, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(2, classes)]
"""
OWN_AUGMENT = "import colorsys\n\ndef same(images):\n    return images\n"


@pytest.fixture
def on_device_1(monkeypatch):
    """Return a go-between for devices with other packages than the server's. One is changed."""
    monkeypatch.setattr(client, "software_digest", lambda: "another")
    seen = []

    def through(change):
        def serve(app, message, context):
            if context.node_config["partition-id"] != 1:
                return app(message, context)
            seen.append(message.metadata.message_type)
            with monkeypatch.context() as patch:
                patch.setattr(host, "_architecture", host._architecture.__wrapped__)  # Not shared.
                change(patch)
                return app(message, context)

        return serve

    through.seen = seen
    return through


def lacking(*modules):
    def change(patch):
        for name in modules:
            patch.setitem(sys.modules, name, None)
        patch.delitem(sys.modules, "own_augment", raising=False)

    return change


def test_a_device_that_has_all_it_needs_is_asked_once(on_device_1):
    train("run", RUN, nodes=DEVICES, through=on_device_1(lacking("timm", "tenseal")))
    assert on_device_1.seen[:3] == ["query", "query", "train"]
    assert on_device_1.seen.count("query") == 2


@pytest.mark.parametrize(
    ("key", "name"), [("model", "own_model:build"), ("augment", "own_augment:same")]
)
def test_the_others_train_without_one_that_lacks_what_own_code_imports(
    key, name, on_device_1, caplog
):
    Path("own_model.py").write_text(OWN)
    Path("own_augment.py").write_text(OWN_AUGMENT)
    run = train("run", RUN | {key: name}, nodes=DEVICES, through=on_device_1(lacking("colorsys")))
    assert f"cannot take part: it lacks colorsys, for {key} = {name}. Install" in caplog.text
    assert on_device_1.seen == ["query", "query"]
    assert summary(run)["rounds"] == 2


def test_one_that_joins_later_is_refused_too(on_device_1, caplog):
    class Late(LocalGrid):
        has_trained = False

        def push_messages(self, messages):
            messages = list(messages)
            self.has_trained |= any(m.metadata.message_type == "train" for m in messages)
            return super().push_messages(messages)

        def get_node_ids(self):
            late = list(self.nodes)[1]
            return [node for node in self.nodes if self.has_trained or node != late]

    Path("own_model.py").write_text(OWN)
    given = RUN | {"model": "own_model:build"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fade_flower.federation.server.roster.SECONDS_TO_ARRIVE", 0)
        train("run", given, nodes=DEVICES, through=on_device_1(lacking("colorsys")), grid=Late)
    assert "it lacks colorsys" in caplog.text
    assert on_device_1.seen == ["query", "query"]


@pytest.fixture
def undescribed(monkeypatch):
    """Return the settings of a model for which devices need timm."""
    monkeypatch.setattr(Architecture, "portable_blueprint", property(lambda self: self.blueprint))
    return RUN | {"model": "timm:test_resnet", "pretrained": False}


@pytest.mark.slow
def test_the_remedy_for_a_library_is_the_devices_own(undescribed, on_device_1):
    remedy = r"it lacks timm, for model = timm:test_resnet.*install.sh device timm.*EXTRAS=timm"
    with pytest.raises(FadeError, match=f"No client can take part: {remedy}"):
        train("run", undescribed, nodes=DEVICES[1:2], through=on_device_1(lacking("timm")))


@pytest.mark.slow
def test_a_version_that_makes_another_model_is_refused(undescribed, on_device_1, caplog):
    import timm

    def other_version(patch):
        create = timm.create_model
        patch.setattr(timm, "create_model", lambda name, **more: create(name, num_classes=99))

    train("run", undescribed, nodes=DEVICES, through=on_device_1(other_version))
    assert f"pip install timm=={timm.__version__}`, as the server has" in caplog.text
    assert on_device_1.seen == ["query", "query"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lacking("tokenizers"), "it lacks tokenizers"),
        (lambda patch: patch.setattr(readiness, "version", lambda name: "9.0"), "tokenizers 9.0"),
    ],
)
def test_text_needs_the_servers_kind_of_tokenizers(change, reason, on_device_1):
    from texts import of_text

    with pytest.raises(FadeError, match=f"No client can take part: .*{reason}"):
        train("run", of_text(), nodes=DEVICES[1:2], through=on_device_1(change))


def test_an_encrypted_run_needs_tenseal_and_a_test_may_need_autoattack():
    def packages(given, attack, trains):
        experiment = SimpleNamespace(settings=tiny(given), architecture=start.architecture)
        return set(software._request(experiment, attack, trains).packages)

    start, encrypted = RunExperiment(tiny()), {"encryption": "ckks"}
    assert packages({}, "", trains=True) == set()
    assert packages(encrypted, "", trains=True) == {"tenseal"}
    assert packages(encrypted, "autoattack", trains=False) == {"pyautoattack"}
