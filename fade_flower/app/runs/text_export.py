"""A run's encoder for transformers alone: as a folder for `from_pretrained`, or its weights."""

import json
import tempfile
from pathlib import Path
from typing import Any, cast

import torch
from safetensors.torch import save

from fade_flower.app.runs.exportable import FOLDER, TOLERANCE, Exported
from fade_flower.app.runs.folder import RunFolder
from fade_flower.app.runs.trained import read_trained
from fade_flower.core.models.architecture import Tensors, assemble
from fade_flower.core.models.libraries import quiet
from fade_flower.errors import FadeError
from fade_flower.methods.text.encoders import TextArchitecture
from fade_flower.methods.text.samples import TOKENIZER, Texts
from fade_flower.methods.text.tokenizing import tokenizer_from

TAKES = "what its tokenizer makes of texts."
TRIED = ["", "Does it give the run's logits, also for [SEP], <s> and 漢字 \U0001f642?"]


def text_model(folder: RunFolder, kind: str, target: str) -> Exported:
    if kind not in (FOLDER, ".safetensors"):
        raise FadeError(
            f"A text model cannot be exported as {kind}, since it needs its tokenizer. End the "
            "name in / for a folder that transformers loads, or in .safetensors for the weights."
        )
    architecture, tensors = cast(tuple[TextArchitecture, Tensors], read_trained(folder))
    model: Any = architecture.backbone.original(tensors)
    with tempfile.TemporaryDirectory() as scratch, quiet("transformers"):
        model.save_pretrained(scratch)
        tokenizer = tokenizer_from(tensors[TOKENIZER].numpy().tobytes(), *architecture.spec.shape)
        tokenizer.save(scratch, architecture.backbone.config["tokenizer"]["special"])
        _check(architecture, tensors, scratch)
        files = {file.name: file.read_bytes() for file in Path(scratch).iterdir()}
    if kind == FOLDER:
        code = (
            f"model = transformers.AutoModelForSequenceClassification.from_pretrained({target!r})\n"
        )
        code += f"tokenizer = transformers.AutoTokenizer.from_pretrained({target!r})"
        return Exported(files, code, TAKES)
    facts = {"format": "pt", "model": architecture.model, "config": model.config.to_json_string()}
    facts |= {"classes": json.dumps(architecture.spec.classes)}
    stored = f"json.loads(safetensors.safe_open({target!r}, 'pt').metadata()['config'])"
    config = f"transformers.{type(model.config).__name__}.from_dict({stored})"
    code = f"model = transformers.{type(model).__name__}({config}).eval()\n"
    code += f"model.load_state_dict(safetensors.torch.load_file({target!r}))"
    return Exported({"": save(model.state_dict(), facts)}, code, TAKES)


@torch.no_grad()
def _check(architecture: TextArchitecture, tensors: Tensors, folder: str) -> None:
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    texts = Texts.of(TRIED, torch.zeros(len(TRIED)).numpy(), *architecture.spec.shape)
    inputs = texts.for_model(tensors).inputs(torch.device("cpu"))
    expected = assemble(architecture.layers, tensors).eval()(inputs)
    tokenize = AutoTokenizer.from_pretrained(folder)
    given = tokenize(TRIED, padding=True, truncation=True, return_tensors="pt")
    found = AutoModelForSequenceClassification.from_pretrained(folder)(**given).logits
    if not (found - expected).abs().max() <= TOLERANCE * expected.abs().max():
        raise FadeError("Once loaded again, the exported model does not give the run's logits.")
