"""The executor beside Flower's own SuperNode loop and Runtime API. The SuperLink is a stand-in."""

import hashlib
import io
import os
import signal
import socket
import threading
import time
import weakref
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pytest
import uvicorn
from family import until
from flwr.app import ConfigRecord, Message, RecordDict
from flwr.app.message import remove_content_from_message
from flwr.supercore.fab import Fab
from flwr.supercore.inflatable.inflatable_object import get_all_nested_objects, get_object_tree
from flwr.supercore.object_store import ObjectStoreFactory
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity
from flwr.supernode import start_client_internal as flower
from flwr.supernode.main import create_app
from flwr.supernode.nodestate import NodeStateFactory

from fade_flower.fleet.bundles import Bundle
from fade_flower.fleet.device import executor
from fade_flower.fleet.device.supernode import with_collection, without_stale_replies

pytestmark = pytest.mark.slow

PROJECT = """
[project]
name = "app"
version = "1.0.0"
[tool.flwr.app]
publisher = "tests"
[tool.flwr.app.components]
serverapp = "app:app"
clientapp = "app:app"
"""
APP = """
import os, time
import httpx
from flwr.app import Message, RecordDict
from flwr.clientapp import ClientApp

app = ClientApp()

@app.query()
def query(message, context):
    order = message.content["order"]["name"]
    if order == "die while answering":
        send = httpx.Client.send
        httpx.Client.send = lambda *a, **k: (send(*a, **k), os._exit(9))
    time.sleep(0.2 * (order == "take long"))
    return Message(RecordDict(), reply_to=message)
"""
APPROVED, UNAPPROVED, NODE, PATIENCE = 1, 2, 7, 60


def bundle_of(code):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, text in {".info/CONTENT": "", "pyproject.toml": PROJECT, "app.py": code}.items():
            archive.writestr(name, text)
    return Fab(hashlib.sha256(buffer.getvalue()).hexdigest(), buffer.getvalue(), {})


class SuperNode:
    def __init__(self):
        self.states = NodeStateFactory(objectstore_factory=ObjectStoreFactory())
        self.state = self.states.state()
        self.state.set_node_id(NODE)
        self.bundles = {APPROVED: bundle_of(APP), UNAPPROVED: bundle_of(APP + "# More.")}

    def _run(self, run_id):
        run = Run.create_empty(run_id)
        run.fab_hash, run.series_id = self.bundles[run_id].hash_str, run_id
        return run

    def receive(self, name, run=APPROVED, download=lambda: None, confirm=lambda: None):
        """Return the message's id, if the SuperNode has all of it."""
        TaskIdentity.task_id, TaskIdentity.run_id, TaskIdentity.node_id = 1, run, 1
        message = Message(RecordDict({"order": ConfigRecord({"name": name})}), NODE, "query")
        message.metadata.__dict__["_message_id"] = message.object_id
        objects = {key: each.deflate() for key, each in get_all_nested_objects(message).items()}
        is_received = without_stale_replies(flower._pull_and_store_message)(
            state=self.state,
            object_store=self.state.object_store,
            node_config={},
            receive=lambda: (remove_content_from_message(message), get_object_tree(message)),
            get_run=self._run,
            get_fab=lambda digest, run: self.bundles[run],
            pull_object=lambda run, key: (download(), objects[key])[1],
            confirm_message_received=lambda run, key: confirm(),
            trusted_entities=None,
        )
        return is_received and message.object_id

    def ask(self, *message, **link):
        """Return the reason in the reply, which must be the only one and to this message."""
        assert (asked := self.receive(*message, **link))
        sent = []

        def send(reply, tree, seconds):
            sent.append(reply)
            return {tree.object_id}, ""

        arguments = self.state, self.state.object_store, send, lambda *_: None
        (
            pushing := threading.Thread(target=flower._push_messages, args=arguments, daemon=True)
        ).start()
        pushing.join(PATIENCE)
        [reply] = sent
        assert reply.metadata.reply_to_message_id == asked
        return reply.error.reason if reply.has_error() else ""

    def await_tasks(self):
        until(lambda: all(task.status.status == "finished" for task in self.state.get_tasks()))


@pytest.fixture
def node(monkeypatch):
    node, done = SuperNode(), threading.Event()
    monkeypatch.setattr(flower, "time", SimpleNamespace(sleep=lambda _: time.sleep(0.02)))
    http = uvicorn.Server(uvicorn.Config(create_app(node.states), log_config=None, ws="none"))
    approved = (Bundle.read(node.bundles[APPROVED].content).digest,)
    device = SimpleNamespace(state=Path.cwd(), signers=(), bundles=approved)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"127.0.0.1:{listener.getsockname()[1]}"
        serving = executor.Executor(device, address, dict(os.environ), lambda: not done.is_set())
        node.executor = threading.Thread(target=serving.serve, daemon=True)
        threads = [threading.Thread(target=http.run, args=([listener],)), node.executor]
        for thread in threads:
            thread.start()
        yield node
        done.set()
        node.executor.join(PATIENCE)
        http.should_exit = True
        threads[0].join()


def test_a_refusal_waits_for_its_message_to_arrive(node):
    assert "has not approved" in node.ask("first", UNAPPROVED, download=lambda: time.sleep(0.7))
    assert "has not approved" in node.ask("second", UNAPPROVED)


def test_each_message_gets_its_own_reply_whatever_befell_the_one_before(node, monkeypatch):
    def broken_off():
        time.sleep(0.3)
        raise ConnectionError

    assert not node.receive("lost on the way", download=broken_off)
    assert node.ask("after the lost one") == ""
    assert not node.receive("not confirmed", confirm=lambda: (node.await_tasks(), broken_off()))
    assert node.ask("after the unconfirmed one") == ""

    # As when the task ends between the check of a heartbeat's token and the heartbeat itself.
    heartbeats, signals = [], []
    monkeypatch.setattr(executor, "BETWEEN_HEARTBEATS", 0.02)
    monkeypatch.setattr(
        node.state, "acknowledge_task_heartbeat", lambda n: bool(heartbeats.append(n))
    )
    monkeypatch.setattr(signal, "raise_signal", signals.append)
    assert node.ask("take long") == ""
    assert (bool(heartbeats), signals) == (True, [])

    # A second reply would be sent in place of the next, so the SuperNode has to start anew.
    assert node.receive("die while answering")
    node.executor.join(PATIENCE)
    assert not node.executor.is_alive()
    assert len(node.state.get_messages_legacy(is_reply=True)) == 1


def test_what_an_exchange_leaves_in_a_cycle_is_freed_with_its_reply():
    left = []

    def push(**_):
        piece = threading.Event()
        piece.cycle = piece
        left.append(weakref.ref(piece))

    with_collection(push)(state=None)
    assert left[0]() is None
