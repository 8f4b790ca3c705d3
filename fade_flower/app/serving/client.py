"""The ClientApp of a run. The same one serves a simulated node and a device."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from flwr.app import Context, Message
from flwr.clientapp import ClientApp

from fade_flower.app.serving.host import RunHost
from fade_flower.app.serving.plain import train_whole
from fade_flower.app.serving.readiness import ReadyRequest, check_ready, software_digest
from fade_flower.errors import FadeError
from fade_flower.federation.node import train as node_train
from fade_flower.federation.node.evaluate import evaluate_model
from fade_flower.federation.wire.messages import (
    HEADER,
    EvalRequest,
    Header,
    TrainRequest,
    pack,
    read_header,
)
from fade_flower.federation.wire.outbox import FETCH
from fade_flower.fleet.certificates import read_credentials
from fade_flower.methods.energy.meter import metered
from fade_flower.methods.privacy import masking


def shipped_client_app(*, mods: Sequence[Any] = ()) -> ClientApp:
    """Return the ClientApp of an [app folder](running.md#editing-the-apps).

    Its model and data are those that the settings name. `mods` are Flower's, and see each message.
    """
    app = ClientApp(mods=[*mods, metered])

    @app.query()
    def query(message: Message, context: Context) -> Message:
        host = RunHost.of(context)
        if HEADER in message.content:
            check_ready(host, read_header(message.content, ReadyRequest))
            return Message(pack(Header()), reply_to=message)
        software = "" if host.simulated_nodes else software_digest()
        node_info = host.node_info().model_copy(update={"software": software})
        return Message(pack(node_info), reply_to=message)

    @app.train()
    def train(message: Message, context: Context) -> Message:
        host = RunHost.of(context)
        if FETCH in message.content:
            return Message(host.outbox().serve(message.content), reply_to=message)
        if masking.is_secure(message):
            credentials = read_credentials(Path(host.credentials)) if host.credentials else None
            return masking.serve_stage(message, context, host, credentials)
        if HEADER not in message.content:
            return Message(train_whole(context, message.content), reply_to=message)
        if (request := read_header(message.content, TrainRequest)).settings.hidden_by:
            raise FadeError("This run hides its updates, so none leaves in the clear.")
        return Message(node_train.train(host, request, message.content), reply_to=message)

    @app.evaluate()
    def evaluate(message: Message, context: Context) -> Message:
        host, request = RunHost.of(context), read_header(message.content, EvalRequest)
        return Message(evaluate_model(host, request, message.content), reply_to=message)

    return app
