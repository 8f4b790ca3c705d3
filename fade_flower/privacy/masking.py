"""A node's side of secure aggregation: its update as one vector, which Flower's mod masks."""

from collections.abc import Callable
from functools import partial

import torch
from flwr.app import Context, Message, RecordDict
from flwr.client.mod import secaggplus_mod
from flwr.common import Code, FitRes, Status, ndarrays_to_parameters
from flwr.common.secure_aggregation.secaggplus_constants import RECORD_KEY_CONFIGS
from flwr.compat.common.recorddict_compat import fitres_to_recorddict

from fade_flower.settings import Settings
from fade_flower.wire.frozen import CACHED, LACKING
from fade_flower.wire.messages import (
    ARRAYS,
    HEADER,
    TrainReply,
    TrainRequest,
    pack,
    read_header,
    read_tensors,
)

PAST_RANGE = "secure-range"
# Counters, such as BatchNorm's of its batches, move much further than weights do.
COUNTS_IN_A_UNIT = 4096
EXTRAS = ("loss", "unclipped")
"""Of a report. They follow the tensors in the vector, so the server learns only their mean."""

Train = Callable[[Context, RecordDict], RecordDict]


class _NoUpdate(Exception):
    """Holds the reply that says why. The protocol's state stays as it was before this stage."""


def is_secure(message: Message) -> bool:
    return RECORD_KEY_CONFIGS in message.content


def unit_of(settings: Settings, blank: torch.Tensor) -> float:
    """What 1 in the vector stands for: a change of 1 by a client that has 1,000 images."""
    weight = 1 if settings.is_private else 1000
    return weight * (1 if blank.is_floating_point() else COUNTS_IN_A_UNIT)


def as_fit_result(*vectors: torch.Tensor) -> RecordDict:
    """The only layout that the protocol takes."""
    parameters = ndarrays_to_parameters([vector.numpy() for vector in vectors])
    return fitres_to_recorddict(FitRes(Status(Code.OK, "OK"), parameters, 1, {}), keep_input=False)


def serve_stage(message: Message, context: Context, train: Train) -> Message:
    """One of the protocol's four. The third trains."""
    try:
        return secaggplus_mod(message, context, partial(_trained, train=train))
    except _NoUpdate as failure:
        return Message(failure.args[0], reply_to=message)


def _trained(message: Message, context: Context, train: Train) -> Message:
    settings = read_header(message.content, TrainRequest).settings
    if LACKING in (plain := train(context, message.content)):
        raise _NoUpdate(plain)
    train_reply, changes = read_header(plain, TrainReply), read_tensors(plain, ARRAYS)
    if train_reply.failed:
        raise _NoUpdate(pack(train_reply))
    [(client, report)], limit = train_reply.trained.items(), settings.secure_range
    chunks = []
    for name, change in sorted(changes.items()):
        chunk = change.flatten().double() * (
            train_reply.factors[name][0] / unit_of(settings, change)
        )
        if chunk.numel() and chunk.abs().max() > limit:  # Flower would clip it, and not say so.
            failed = {client: f"{PAST_RANGE}: {name} moved by more than {limit:g}"}
            raise _NoUpdate(pack(train_reply.model_copy(update={"trained": {}, "failed": failed})))
        chunks.append(chunk)
    extras = torch.tensor([getattr(report, key) for key in EXTRAS], dtype=torch.float64)
    chunks.append(extras.clamp_(-limit, limit))
    content = as_fit_result(torch.cat(chunks))
    bare = {client: report.model_copy(update=dict.fromkeys(EXTRAS, 0.0))}
    content[HEADER] = pack(train_reply.model_copy(update={"trained": bare}))[HEADER]
    if CACHED in plain:
        content[CACHED] = plain[CACHED]
    return Message(content, reply_to=message)
