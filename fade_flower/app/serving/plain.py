"""Serving the train message of Flower's own strategies: the whole model in, the whole model out.

Such a message lacks our header, and so the settings, which then come from Flower's run config.
"""

from threading import Event

from flwr.app import ArrayRecord, Context, MetricRecord, RecordDict

from fade_flower.app.data.loading import load_spec
from fade_flower.app.run_model.layout import architecture_of, sized
from fade_flower.app.serving.host import RunHost
from fade_flower.core.hardware import gpu_of, pick_device
from fade_flower.core.models.architecture import Architecture, Span
from fade_flower.core.options.budgets import Bytes, size_text
from fade_flower.core.options.values import whole_number
from fade_flower.core.training.flower_config import following
from fade_flower.core.training.job import Job
from fade_flower.core.training.local import Trainer
from fade_flower.core.training.memory_plan import MemoryPlan
from fade_flower.core.training.methods import Needs
from fade_flower.core.training.objectives import objective_for
from fade_flower.core.training.recipe import recipe
from fade_flower.errors import FadeError
from fade_flower.federation.settings import Settings
from fade_flower.federation.settings.choices import TEXTBOOK
from fade_flower.federation.settings.schema import edited
from fade_flower.federation.wire.arrays import decode, encode
from fade_flower.federation.wire.messages import ARRAYS


def train_whole(context: Context, content: RecordDict) -> RecordDict:
    """Train the whole model that the message holds, and return it.

    The node trains as the client with its own `partition-id`, by the run config.
    """
    # The other recipes count on our own server's step, schedule and guard.
    given = {"recipe": TEXTBOOK} | edited(context.run_config)
    host, settings = RunHost.of(context), Settings.read(given)
    host.refuse_plain_updates()
    host.approved.check(settings, reads_files=True)
    if settings.sharing.sends_changes:
        raise FadeError("Under privacy settings, a node serves only fade-flower's own ServerApp.")
    spec = load_spec(sized(settings))
    architecture = architecture_of(settings, spec)
    server_round = whole_number(content["config"]["server-round"])
    usual = recipe(settings, server_round)
    if (needs := Needs.of(objective_for(usual.objective))) and needs.has_tensors:
        raise FadeError(f"objective: the tensors of {settings.objective} need our own ServerApp.")
    budget = host.budget_bytes(device := pick_device(settings.device))
    job = Job(
        client=host.partition_id,
        server_round=server_round,
        module=Span(0, len(architecture.layers)),
        output_shape=(len(spec.classes),),
        recipe=usual,
        memory_plan=_within(budget, architecture, settings) if budget else MemoryPlan(),
        budget="full",
        needs=needs,
    )
    # That key is for Flower's own mods, which have seen the message by now.
    config = {key: value for key, value in content["config"].items() if key != "clipping_norm"}
    job = following(config, job, settings)
    trainer = Trainer(settings, architecture, device)
    shard = host.data(settings, spec).shard(job.client)
    model = decode(content.array_records[ARRAYS])
    trained = trainer.train(job, shard, dict(model), Event())
    metrics = MetricRecord({"num-examples": trained.samples, "loss": trained.loss})
    return RecordDict({ARRAYS: ArrayRecord(encode(model | trained.tensors)), "metrics": metrics})


def _within(size: int, architecture: Architecture, settings: Settings) -> MemoryPlan:
    """Return a memory plan by which the whole model trains in `size` bytes, or raise FadeError.

    Such a strategy averages whole models, so a node that cannot train one takes no part.
    """
    from fade_flower.core.partition.costs import Costs  # Under our ServerApp, no device plans.
    from fade_flower.core.partition.plans import Room
    from fade_flower.core.partition.savings import savings_for

    costs = Costs(architecture, settings).on(gpu_of(pick_device(settings.device)))
    for savings in savings_for(costs):
        if made := Room(Bytes(size), size, costs, savings).as_whole():
            return made.memory_plan[costs.whole]
    raise FadeError(
        f"memory-budget: the whole model does not fit {size_text(size)}. Only fade-flower's own "
        "strategies can have a node train a part of it."
    )
