"""Publishing a run's model to a fleet."""

import zipfile
from collections.abc import Sequence
from pathlib import Path

import torch
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from fade_flower.app.launch.own_imports import sources_of, with_imports
from fade_flower.app.runs.export import FORMATS, export
from fade_flower.app.runs.exportable import FOLDER, TOLERANCE
from fade_flower.app.runs.folder import RunFolder
from fade_flower.app.runs.prediction import classifier_settings, given_to
from fade_flower.app.runs.published import CODE, PublishedModel, write_published
from fade_flower.app.runs.trained import read_trained
from fade_flower.core.models.architecture import Architecture, Tensors, assemble
from fade_flower.core.options.own_code import OWN_NAME
from fade_flower.core.seeds import seeded_torch
from fade_flower.errors import FadeError
from fade_flower.fleet.publications import Publication, Published

NO_EXPORT = "none"
EXPORTS = {kind[1:]: f"export{kind}" for kind in FORMATS if kind != FOLDER} | {"folder": "export/"}


def publish(
    run: RunFolder, published: Published, key: Ed25519PrivateKey, exports: Sequence[str]
) -> Publication:
    """Sign the run's model. Without `exports`, it gets those of the model that it replaces."""
    if unknown := {*exports} - {*EXPORTS, NO_EXPORT}:
        raise FadeError(f"--export: choose {', '.join(EXPORTS)} or none, not {min(unknown)!r}.")
    settings = classifier_settings(run)
    with published.drafting() as draft:
        last = published.last(key)
        exports = exports or (exports_in(last) if last else [])
        before = run.model_round()
        architecture, tensors = read_trained(run)
        if not all(each.isfinite().all() for each in tensors.values()):
            raise FadeError(f"The weights in {run.path} are not all finite: the run has diverged.")
        note = run.read_summary().get("model_note") or ""
        write_published(draft, settings, architecture, tensors, note)
        imports = architecture.device_libraries + _pack_code(draft, settings.model)
        _check(draft, architecture, tensors)
        for kind in {*exports} - {NO_EXPORT}:
            export(run, f"{draft}/{EXPORTS[kind]}")
            if before and run.model_round() != before:
                raise FadeError(
                    f"{run.path} went on to another round while it was being exported. Wait "
                    "until it ends, or give a --round that it has kept."
                )
        return published.publish(draft, key, imports)


def exports_in(publication: Publication) -> list[str]:
    names = {file.partition("/")[0] for file in publication.model.files}
    return [kind for kind, name in EXPORTS.items() if name.rstrip("/") in names]


def _pack_code(draft: Path, model: str) -> list[str]:
    """Add a user's model from the working directory. Return its package if that is elsewhere."""
    if not OWN_NAME.fullmatch(model):
        return []
    package, here = model.partition(":")[0].partition(".")[0], Path.cwd()
    if not (sources := sources_of(package, here)):
        return [package]
    files = {each.relative_to(here) for each in with_imports(sources, here)}
    with zipfile.ZipFile(draft / CODE, "w") as archive:  # Without dates, which would differ.
        for folder in sorted({folder for each in files for folder in each.parents[:-1]}):
            archive.writestr(zipfile.ZipInfo(f"{folder}/"), b"")  # It may have no __init__.py.
        for file in sorted(files):
            archive.writestr(zipfile.ZipInfo(str(file)), file.read_bytes())
    return []


@torch.no_grad()
def _check(draft: Path, architecture: Architecture, tensors: Tensors) -> None:
    """Raise FadeError unless the folder, read as a device reads it, gives the run's logits."""
    theirs = PublishedModel.read(draft)
    with seeded_torch(0):
        if theirs.settings.modality == "text":
            given = given_to(architecture, tensors, theirs.settings, ["Is it the same?"])
            inputs = next(given.batches(1))[1]
        else:
            inputs = torch.rand(2, *architecture.spec.shape)
    with seeded_torch(0):
        expected = assemble(architecture.layers, tensors).eval()(inputs.clone())
    with seeded_torch(0):
        found = theirs.model()(inputs)
    if not (found - expected).abs().max() <= TOLERANCE * expected.abs().max():
        raise FadeError("Read as a device would read it, the model does not give the run's logits.")
