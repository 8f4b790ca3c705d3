"""The linear probe: how well logistic regression does on a frozen encoder's features."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from flwr.app import ArrayRecord
from torch import Tensor, nn

from fade_flower.core.data.samples import Samples
from fade_flower.core.evaluation.causes import with_dependence
from fade_flower.core.evaluation.sizing import fitting_batch, shrinking
from fade_flower.core.models.blocks import MeanOverPlaces
from fade_flower.federation.server.evaluator import Evaluator
from fade_flower.federation.wire.arrays import decode
from fade_flower.methods.mkd.byol import network

MOST_LABELS, BATCH, ITERATIONS = 10_000, 250, 200


def fitted(features: Tensor, labels: Tensor, classes: int) -> nn.Linear:
    """Fit a linear layer from zero, by the summed cross-entropy plus half the squared weights."""
    linear: nn.Linear = nn.utils.skip_init(nn.Linear, features.shape[1], classes)  # type: ignore[no-untyped-call]
    for weights in linear.to(features).parameters():
        nn.init.zeros_(weights)
    optimiser = torch.optim.LBFGS(
        linear.parameters(), max_iter=ITERATIONS, line_search_fn="strong_wolfe"
    )

    def loss() -> Tensor:
        optimiser.zero_grad()
        penalty = linear.weight.square().sum() / (2 * len(labels))
        torch.autograd.backward(total := F.cross_entropy(linear(features), labels) + penalty)
        return total.detach()

    optimiser.step(loss)  # type: ignore[no-untyped-call]
    return linear


def probe_hits(
    encoder: nn.Module,
    known: Samples,
    tested: Samples,
    classes: int,
    device: torch.device,
    batch: int = BATCH,
) -> int:
    @torch.no_grad()
    def features(images: Samples) -> Tensor:
        chunks = (images[at : at + batch].inputs(device) for at in range(0, len(images), batch))
        return torch.cat([MeanOverPlaces()(encoder(each)) for each in chunks])

    seen = features(known)
    mean, scale = seen.mean(dim=0), seen.std(dim=0).clamp(min=1e-8)
    linear = fitted((seen - mean) / scale, torch.tensor(known.labels, device=device), classes)
    guesses = linear((features(tested) - mean) / scale).argmax(dim=1)
    return int((guesses.cpu().numpy() == tested.labels).sum())


class ProbeEvaluator(Evaluator):
    """Scores an encoder by the linear probe.

    This is the only place where FedMKD reads labels. Without any, its figures are None.
    """

    def validation(self, arrays: ArrayRecord) -> dict[str, Any]:
        data, count = self.experiment.data, self.experiment.settings.evaluate_samples
        assert data
        hits, samples = self._probe(decode(arrays), data.validation, count)
        if not samples:
            return {}
        return {"validation_probe_accuracy": hits / samples, "validation_samples": samples}

    def test(self, arrays: ArrayRecord) -> dict[str, Any]:
        data, count = self.experiment.data, self.experiment.settings.test_samples
        assert data
        hits, samples = self._probe(decode(arrays), data.test, count)
        untrained, _ = self._probe(self.experiment.start_tensors(), data.test, count)
        report = {
            "probe_accuracy": hits / samples if samples else None,
            "untrained_probe_accuracy": untrained / samples if samples else None,
            "probe_labels": len(self._known()),
            "samples": samples,
        }
        return with_dependence(report, self.dependence(arrays, stop=-1))

    def _labelled(self, images: Samples) -> Samples:
        classes = len(self.experiment.architecture.spec.classes)
        return images[np.flatnonzero((images.labels < classes) & (classes > 1))]

    def _known(self) -> Samples:
        """Return the clients' images and the public ones, which lie in one store."""
        data = self.experiment.data
        assert data
        assert data.public is not None
        both = (data.train, data.public)
        rows, labels = (
            np.concatenate([getattr(e, key) for e in both]) for key in ("rows", "labels")
        )
        return self._labelled(replace(data.train, rows=rows, labels=labels)).sample(MOST_LABELS)

    def _probe(self, tensors: Mapping[str, Tensor], images: Samples, most: int) -> tuple[int, int]:
        architecture, device = self.experiment.architecture, self.experiment.device
        known, tested = self._known(), self._labelled(images).sample(most)
        if len(known) < 2 or not len(tested):
            return 0, 0
        encoder = network(architecture.layers[:-1], tensors, device).eval()
        classes = len(architecture.spec.classes)
        hits = partial(probe_hits, encoder, known, tested, classes, device)
        return shrinking(hits, fitting_batch(self.requests.image_bytes, device, BATCH)), len(tested)
