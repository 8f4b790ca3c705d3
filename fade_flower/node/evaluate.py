"""A node's part in scoring the model."""

import sys
from contextlib import closing
from functools import partial
from threading import Event

import numpy as np
import torch
from flwr.app import RecordDict

from fade_flower import memory
from fade_flower.data.images import Images
from fade_flower.evaluation.accuracy import Pgd, Score, Subject, attack_of, judge
from fade_flower.evaluation.eval_set import Bench, Subjects, one_model
from fade_flower.evaluation.personal import personal_subjects
from fade_flower.evaluation.sizing import BATCH, TooLittleMemory, halved_to, room_for_images, whole
from fade_flower.hardware import pick_device, threads_limited_to
from fade_flower.models.architecture import Architecture, Tensors, architecture_of, assemble
from fade_flower.node.hosting import Host
from fade_flower.node.runtime import lanes_on
from fade_flower.node.workers import side_by_side
from fade_flower.training.fast.rewrites import ready_to_attack
from fade_flower.training.local import Trainer
from fade_flower.training.prefix import frozen_model
from fade_flower.wire.messages import Exam, Marks, pack, take_tensors

SECONDS_FOR_A_BATCH = 86_400


def examine(host: Host, exam: Exam, content: RecordDict) -> RecordDict:
    """Score the whole model on held-out images."""
    host.tune_memory()
    architecture = architecture_of(exam.settings, exam.spec)
    data = host.data(exam.settings, exam.spec)
    images = (data.test if exam.part == "test" else data.validation).sample(exam.samples)
    if exam.starts is not None:
        score = score_batches(exam, architecture, take_tensors(content), images)
    else:
        size = sum(layer.bytes for layer in architecture.layers)
        with memory.held_to(exam.limit, pick_device(exam.settings.device), message=size):
            score = _score_clients(host, exam, architecture, content, images)
    return pack(Marks(score=score))


def subject_of(architecture: Architecture, tensors: Tensors, device: torch.device) -> Subject:
    model = whole(lambda: ready_to_attack(assemble(architecture.layers, tensors).to(device)))
    return Subject(model.eval().requires_grad_(False))


def _room(exam: Exam, device: torch.device) -> int:
    """This node's share, in images."""
    if not exam.image_bytes:
        return sys.maxsize
    return max(1, room_for_images(exam.image_bytes, device) // exam.nodes_at_once)


def score_batches(
    exam: Exam, architecture: Architecture, tensors: Tensors, images: Images
) -> Score:
    """A share of the run's own images, a block to a core."""
    settings, device = exam.settings, pick_device(exam.settings.device)
    subject = subject_of(architecture, tensors, device)
    attacker, starts = Pgd(attack_of(settings)), exam.starts or []
    room, (lanes, threads) = _room(exam, device), lanes_on(device, settings)
    lanes = max(1, min(lanes, len(starts), room))
    batch = halved_to(room // lanes, exam.batch)

    def score(start: int, stop: Event | None = None) -> Score:
        block = images[start : start + BATCH]
        return Score.of(judge(subject, block, attacker, device, batch, first=start))

    tasks = [partial(score, start) for start in starts]
    results = side_by_side(tasks, lanes=lanes, timeout=SECONDS_FOR_A_BATCH, keep_threads=True)
    total, crowded_out = Score(), []
    with threads_limited_to(threads), closing(results):
        for start, result in zip(starts, results, strict=True):
            if isinstance(result, TooLittleMemory) and lanes > 1:
                crowded_out.append(start)
            elif isinstance(result, Exception):
                raise result
            else:
                total += result
        return sum(map(score, crowded_out), total)


def _score_clients(
    host: Host, exam: Exam, architecture: Architecture, content: RecordDict, images: Images
) -> Score:
    """Within a budget: the model is read in place from the message."""
    settings, data = exam.settings, host.data(exam.settings, exam.spec)
    device, tensors = pick_device(settings.device), take_tensors(content)
    batch = halved_to(_room(exam, device), exam.batch)
    subjects: Subjects
    if settings.is_personal:
        store = host.store(exam.store) if exam.store else None
        subjects = partial(
            personal_subjects,
            Trainer(settings, architecture, device),
            data,
            shared=tensors,
            kept=lambda client: store.load(client, exam.clients[client]) if store else {},
            clients=exam.clients,
            at_once=batch,
            lean=exam.lean,
        )
    else:
        model = whole(partial(frozen_model, architecture.layers, tensors, device, lean=exam.lean))
        subjects = one_model(Subject(model))
    del tensors
    verdicts = Bench(subjects, images, device, batch).judge(Pgd(attack_of(settings)))
    if settings.is_personal:
        verdicts = verdicts[np.isin(data.owners_of(images), list(exam.clients))]
    return Score.of(verdicts)
