"""A trained model as a file or a folder that needs nothing from this package."""

import logging
import re
import warnings
from importlib.util import find_spec
from pathlib import Path

from fade_flower.app.runs.export_files import check_free, write_export
from fade_flower.app.runs.export_graphs import as_onnx, as_program, as_torchscript
from fade_flower.app.runs.export_weights import as_folder, as_safetensors
from fade_flower.app.runs.exportable import FOLDER, Exportable, Exported
from fade_flower.app.runs.folder import RunFolder
from fade_flower.app.runs.preprocessing import Preprocessing
from fade_flower.app.runs.text_export import text_model
from fade_flower.app.runs.trained import assembled, read_trained
from fade_flower.errors import FadeError, missing_extra

log = logging.getLogger(__name__)

MAX_REASON = 300
FORMATS = {
    ".pt2": as_program,
    ".pt": as_torchscript,
    ".onnx": as_onnx,
    ".safetensors": as_safetensors,
    FOLDER: as_folder,
}


def export(folder: RunFolder, target: str | Path) -> Exported:
    """Write the format that the suffix names, or a folder if the name ends in a slash."""
    path = Path(target)
    kind = FOLDER if str(target).endswith("/") else path.suffix.lower()
    if kind not in FORMATS:
        raise FadeError(
            f"{target}: end the name in .pt2 (torch.export), .pt (TorchScript), .onnx or "
            ".safetensors, or in / for a folder that timm or transformers loads."
        )
    if kind == ".onnx" and find_spec("onnxscript") is None:
        raise missing_extra("ONNX", "onnx")
    check_free(path, is_folder=kind == FOLDER)
    exported = EXPORTERS[folder.read_settings().modality](folder, kind, str(path))
    write_export(path, exported.files)
    return exported


def image_model(folder: RunFolder, kind: str, target: str) -> Exported:
    run = _exportable(folder)
    try:
        with warnings.catch_warnings(action="ignore"):  # The exporters', of their own internals.
            return FORMATS[kind](run, target)
    except Exception as error:
        others = " or ".join(other for other in FORMATS if other not in (kind, FOLDER))
        raise FadeError(
            f"The model cannot be exported as {kind}: {_reason(error)}\nTry {others}."
        ) from None


EXPORTERS = {"images": image_model, "text": text_model}


def _exportable(folder: RunFolder) -> Exportable:
    architecture, tensors = read_trained(folder)
    model = assembled(architecture, tensors).requires_grad_(False)
    classes = architecture.spec.classes
    if not (settings := folder.read_settings()).traits.is_classifier:
        log.warning("The model is an encoder. Its last layer is untrained, and names no classes")
        classes = ()
    if note := folder.read_summary().get("model_note"):
        log.warning("%s", note)
    preprocessing = Preprocessing.of(architecture, model, settings.decoder)
    return Exportable(architecture, tensors, model, classes, preprocessing)


def _reason(error: BaseException) -> str:
    """Return the innermost error, after the operator if any of the errors around it names one."""
    texts = [str(error)]
    while cause := error.__cause__:
        texts.append(str(error := cause))
    operator = re.search(r"(?:ops\.|op=')(\w+\.\w+)", "\n".join(reversed(texts)))
    first_line = texts[-1].strip().partition("\n")[0][:MAX_REASON] or type(error).__name__
    return f"it fails at the operator {operator[1]}. {first_line}" if operator else first_line
