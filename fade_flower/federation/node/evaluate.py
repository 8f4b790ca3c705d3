"""A node's part in scoring the model."""

import sys
from contextlib import closing
from functools import partial
from threading import Event

import torch
from flwr.app import RecordDict
from torch import nn

from fade_flower.core import memory
from fade_flower.core.data.samples import Samples
from fade_flower.core.evaluation.accuracy import (
    ByGroup,
    ModelUnderTest,
    Score,
    added,
    judge,
    scores_by,
)
from fade_flower.core.evaluation.eval_set import EvalSet, ModelsUnderTest, in_test_order, one_model
from fade_flower.core.evaluation.sizing import TooLittleMemory, halved_to, room_for_images, whole
from fade_flower.core.hardware import pick_device, threads_limited_to
from fade_flower.core.models.architecture import Architecture, Tensors, assemble
from fade_flower.core.training.fast.kernels import with_quick_kernels
from fade_flower.core.training.fast.rewrites import ready_to_attack
from fade_flower.core.training.local import Trainer
from fade_flower.core.training.prefix import model_to_evaluate
from fade_flower.core.training.recomputing import recomputing
from fade_flower.core.training.stored import store_frozen
from fade_flower.federation.data.federated import FederatedData
from fade_flower.federation.node.frozen_cache import Take
from fade_flower.federation.node.hosting import Host
from fade_flower.federation.node.runtime import workers_on
from fade_flower.federation.node.workers import run_parallel
from fade_flower.federation.personal import personal_models
from fade_flower.federation.wire.messages import EvalReply, EvalRequest, pack

SECONDS_FOR_A_BATCH = 86_400


def evaluate_model(host: Host, request: EvalRequest, content: RecordDict) -> RecordDict:
    """Score the whole model on held-out images."""
    host.approved.check(request.settings)
    host.tune_memory()
    return host.serve(content, partial(_evaluate, host, request))


def _evaluate(host: Host, request: EvalRequest, take: Take) -> RecordDict:
    architecture = host.architecture(request.settings, request.spec, request.blueprint)
    data = host.data(request.settings, request.spec)
    images = held_out(data, request)
    if request.starts is not None:
        by_class = score_batches(request, architecture, take(), images)
        return pack(EvalReply(score=sum(by_class.values(), Score()), by_class=by_class))
    stores = request.memory_plan.stores
    size = sum(layer.bytes - stores * layer.matrix_bytes for layer in architecture.layers)
    limit = memory.held_to(request.limit, pick_device(request.settings.device), message=size)
    with limit, host.reusing(request.batch * request.image_bytes):
        return pack(_score_clients(host, request, architecture, take(), images))


def held_out(data: FederatedData, request: EvalRequest) -> Samples:
    """Return the images that a request is about, in the order of its blocks."""
    if request.part == "validation":
        return data.validation.sample(request.samples)
    return in_test_order(data.test.sample(request.samples), request.block)


def model_under_test(
    architecture: Architecture, tensors: Tensors, device: torch.device
) -> ModelUnderTest:
    model = whole(lambda: ready_to_attack(assemble(architecture.layers, tensors).to(device)))
    return ModelUnderTest(model.eval().requires_grad_(False))


def _room(request: EvalRequest, device: torch.device) -> int:
    """Return this node's share of the memory, in images."""
    if not request.image_bytes:
        return sys.maxsize
    return max(1, room_for_images(request.image_bytes, device) // request.nodes_at_once)


def score_batches(
    request: EvalRequest, architecture: Architecture, tensors: Tensors, images: Samples
) -> ByGroup:
    """Score a share of the run's own images by class, with a block on each core."""
    settings, device = request.settings, pick_device(request.settings.device)
    tested, images = model_under_test(architecture, tensors, device), images.for_model(tensors)
    tested = ModelUnderTest(with_quick_kernels(tested.model))
    attacker = settings.task.attacker(request.attack, settings, len(request.spec.classes))
    starts = request.starts or []
    room, (workers, threads) = _room(request, device), workers_on(device, settings)
    workers = max(1, min(workers, len(starts), room))
    batch = halved_to(room // workers, request.batch)

    def score(start: int, stop: Event | None = None) -> ByGroup:
        block = images[start : start + request.block]
        return scores_by(block.labels, judge(tested, block, attacker, device, batch, first=start))

    tasks = [partial(score, start) for start in starts]
    results = run_parallel(tasks, workers=workers, timeout=SECONDS_FOR_A_BATCH, keep_threads=True)
    parts, crowded_out = [], []
    with threads_limited_to(threads), closing(results):
        for start, result in zip(starts, results, strict=True):
            if isinstance(result, TooLittleMemory) and workers > 1:
                crowded_out.append(start)
            elif isinstance(result, Exception):
                raise result
            else:
                parts.append(result)
        return added([*parts, *map(score, crowded_out)])


def _score_clients(
    host: Host,
    request: EvalRequest,
    architecture: Architecture,
    tensors: Tensors,
    images: Samples,
) -> EvalReply:
    """Score the model on the clients' held-out images, within a budget.

    The model is read in place, from the message or from the disk.
    """
    settings, data = request.settings, host.data(request.settings, request.spec)
    data, images = data.for_model(tensors), images.for_model(tensors)
    device, plan = pick_device(settings.device), request.memory_plan
    batch = halved_to(_room(request, device), request.batch)
    models_under_test: ModelsUnderTest
    if settings.is_personal:
        store = host.store(request.store) if request.store else None
        models_under_test = partial(
            personal_models,
            Trainer(settings, architecture, device),
            data,
            shared=tensors,
            kept=lambda client: store.load(client, request.clients[client]) if store else {},
            clients=request.clients,
            at_once=batch,
            sliced=plan.sliced,
        )
    else:
        store_frozen(tensors, architecture.layers, frozenset(), plan, device)
        model = whole(
            partial(model_to_evaluate, architecture.layers, tensors, device, sliced=plan.sliced)
        )
        model = nn.Sequential(*recomputing(model, plan))
        models_under_test = one_model(ModelUnderTest(model))
    del tensors
    attacker = settings.task.attacker(request.attack, settings, len(request.spec.classes))
    eval_set = EvalSet(models_under_test, images, device, batch, request.block)
    blocks = eval_set.blocks(attacker, request.first, request.stop)
    by_class = added(scores_by(images.labels[rows], verdicts) for rows, verdicts in blocks)
    score = sum(by_class.values(), Score())
    by_class = by_class if request.by_class else {}
    return EvalReply(score=score, by_class=by_class, held=len(images), duplicates=data.duplicates)
