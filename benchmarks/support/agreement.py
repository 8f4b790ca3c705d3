"""Compare a round on a GPU with the same round by the plain update on the CPU."""

import runpy
import tempfile
from contextlib import chdir
from pathlib import Path

import torch

import fade_flower
from fade_flower.app.run_model.experiment import RunExperiment
from fade_flower.app.runs.folder import RunFolder
from fade_flower.core.models.architecture import Tensors

Given = dict[str, object]
TEXTS = Path(__file__).resolve().parents[2] / "tests" / "texts.py"
ROUND: Given = {"strategy": "fade-auto", "budgets": "full", "split": "iid", "recipe": "textbook"}
ROUND |= {"num-server-rounds": 1, "clients-per-round": 1, "local-steps": 2, "batch-size": 4}
ROUND |= {"optimizer": "sgd", "learning-rate": 0.05, "learning-rate-warmup": 0}
ROUND |= {"evaluate-every": 0, "evaluate-samples": 1, "test-samples": 1, "report": False}
ROUND |= {"skip-tactics": False, "bfloat16-attack": False}
# A GPU draws other noise. At this radius the attack still runs, but hardly changes the update.
ROUND |= {"attack-steps": 1, "train-epsilon": 1e-6, "epsilon": 0}
PLAIN: Given = {"device": "cpu", "budgets": "full", "fast-path": False}
NO_DROPOUT = "hidden_dropout_prob = 0.0, attention_probs_dropout_prob = 0.0"


def settings_for(kind: str) -> Given:
    """Return a case's settings. For text, write a tiny BERT and a table into the working folder."""
    if kind == "text":
        text: Given = runpy.run_path(str(TEXTS))["of_text"]()
        return text | ROUND | {"model-options": NO_DROPOUT, "edit-samples": 1}
    own: dict[str, Given] = {"streamed": {"budgets": "12MiB"}, "lora": {"trainable": "lora"}}
    return ROUND | {"model": "vit-small"} | own[kind]


def _trained(given: Given, out: str) -> tuple[str, Tensors]:
    """Return the way in which the client trained, and the change of each matrix."""
    folder = RunFolder(fade_flower.run(given, out=out, runtime="local"))
    experiment = RunExperiment(folder.read_settings())
    start, end = experiment.start_tensors(), folder.read_tensors(folder.checkpoint)
    matrices = (name for name in start if name in end and start[name].ndim > 1)
    return experiment.plans[0].shown_way.name, {n: end[n] - start[n].cpu() for n in matrices}


def errors_of_round(device: torch.device, kind: str) -> tuple[str, dict[str, float]]:
    """Return the way, and each trained matrix's error as a share of its change on the CPU."""
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        given = settings_for(kind)
        way, got = _trained(given | {"device": device.type}, "checked")
        _, true = _trained(given | PLAIN, "plain")
    return way, {n: float((got[n] - t).norm() / t.norm()) for n, t in true.items() if t.any()}
