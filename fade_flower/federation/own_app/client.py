"""A ClientApp that trains a user's own model on a user's own Dataset."""

from collections.abc import Callable, Sequence
from typing import Any

from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from torch import nn

from fade_flower.core.data.datasets import item_of, length_of
from fade_flower.core.library.layers import cut
from fade_flower.core.library.planning import plan
from fade_flower.core.library.recipe import Recipe
from fade_flower.core.library.training import train
from fade_flower.core.options.own_code import with_place
from fade_flower.core.training.flower_config import followed
from fade_flower.errors import FadeError
from fade_flower.federation.node import train as node_train
from fade_flower.federation.own_app.hosting import OwnHost, check_constants
from fade_flower.federation.wire.messages import HEADER, TrainRequest, pack, read_header
from fade_flower.federation.wire.outbox import FETCH


def client_app(
    make_model: Callable[[], nn.Module],
    load_data: Callable[[Context], Any],
    *,
    mods: Sequence[Any] = (),
    recipe: Recipe | None = None,
    mean: Sequence[float] = (),
    std: Sequence[float] = (),
) -> ClientApp:
    """Return a Flower ClientApp for [your own app](library.md#your-own-flower-app).

    Each node is one client. It keeps to the `memory-budget` in its config, or else to the
    strategy's `budgets`.

    - `make_model()` returns a model like the one that the server has cut, with any weights.
    - `load_data(context)` returns the node's map-style Dataset of `(image, label)`, with pixels
      in [0, 1].
    - `mods` are Flower's, and see each message.
    - `recipe`, `mean` and `std` count only under a strategy that is not from `strategy`, such as
      Flower's plain `FedAvg`. The last two are as for `cut`.
    """
    if isinstance(make_model, nn.Module) or not callable(make_model):
        raise FadeError("make_model: give a function or a class that makes the model.")
    if not callable(load_data):
        raise FadeError("load_data: give a function that takes the context and returns a Dataset.")
    app = ClientApp(mods=list(mods))

    def loaded(context: Context) -> Any:
        try:
            return load_data(context)
        except Exception as error:
            reason = with_place(error, getattr(load_data, "__module__", ""))
            raise FadeError(f"load_data fails: {reason}") from error

    @app.query()
    def query(message: Message, context: Context) -> Message:
        host = OwnHost.serving(context, make_model, loaded)
        check_constants(make_model)
        return Message(pack(host.node_info()), reply_to=message)

    @app.train()
    def serve(message: Message, context: Context) -> Message:
        host, content = OwnHost.serving(context, make_model, loaded), message.content
        if FETCH in content:
            reply = host.outbox().serve(content)
        elif HEADER in content:
            reply = node_train.train(host, read_header(content, TrainRequest), content)
        else:
            reply = _train_whole(host, content, recipe or Recipe(), mean, std)
        return Message(reply, reply_to=message)

    return app


def _train_whole(
    host: OwnHost, content: RecordDict, recipe: Recipe, mean: Sequence[float], std: Sequence[float]
) -> RecordDict:
    """Serve one of Flower's own strategies, which send and expect the whole model."""
    model, dataset = host.make_model(), host.load_data(host.context)
    (key, arrays), *_ = content.array_records.items()
    config = {k: v for record in content.config_records.values() for k, v in record.items()}
    model.load_state_dict(arrays.to_torch_state_dict())
    samples = length_of(dataset)
    layers = cut(model, item_of(dataset, 0)[0][None], mean=mean, std=std)
    # Such a strategy has no place for a head.
    own = {"module-loss": "model", "seed": (recipe.seed + host.partition_id) % 2**32}
    recipe = Recipe(**{**recipe.given, **followed(config), **own})
    made = plan(layers, host.node_info().memory_budget or "full", recipe)
    if (needs := made.job(1).needs) and needs.has_tensors:
        raise FadeError("objective: its tensors need a strategy from fade_flower.strategy.")
    loss = train(layers, dataset, made, round=int(str(config.get("server-round", 1))))
    metrics = MetricRecord({"num-examples": samples, "loss": loss})
    return RecordDict({key: ArrayRecord(model.state_dict()), "metrics": metrics})
