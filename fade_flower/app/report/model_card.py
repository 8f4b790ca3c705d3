"""`model-card.md`: a record of how a run's model came to be, from its folder alone."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import Any

from fade_flower.app.comparison.formats import markdown_text
from fade_flower.app.report.wording import energy_rows, quantity
from fade_flower.app.runs.data_warnings import DUPLICATES
from fade_flower.app.runs.dependence import checked_summary
from fade_flower.app.runs.folder import RunFolder
from fade_flower.app.runs.result_lines import kept_lines, privacy_lines, result_lines
from fade_flower.app.runs.trained import ORIGIN
from fade_flower.core.files import write_whole
from fade_flower.federation.settings import Settings
from fade_flower.methods.energy.totals import Account

Facts = Mapping[str, Any]


def write_model_card(folder: RunFolder) -> Path:
    summary, settings, lines = (
        checked_summary(folder),
        folder.read_settings(),
        folder.read_metrics(),
    )
    digest = ""  # A run with frozen weights has no such file while it is going.
    with suppress(FileNotFoundError), folder.model.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    versions = [f"{name} {version}" for name, version in summary["versions"].items()]
    sections = {
        "Model": _items(
            f"{settings.model}, trained by {settings.strategy} for {len(lines):,} "
            f"round{'s' * (len(lines) != 1)}, with seed {settings.seed}. The run's status: "
            f"{summary['status']}.",
            f"It began from {_start(summary, settings)}.",
            _what_trained(settings),
            *kept_lines(summary),
            digest and f"SHA-256 of {folder.model.name}: {digest}",
            f"{', '.join(versions)}, on {summary['hardware']}.",
        ),
        "Data": _data(summary, settings),
        "Threat model and robustness": _robustness(summary, settings),
        "Privacy": _items(
            *privacy_lines(summary) or ["It was trained without differential privacy."],
            "The server saw only sums of updates." * bool(settings.hidden_by),
            settings.withdrawn and f"Withdrawn clients: {settings.withdrawn}.",
        ),
        "Energy": _table(energy_rows(summary["energy"])),
        "Who trained what": _contributions(summary["layers"], lines, settings),
    }
    text = "# Model card\n\nThis is a record of one run. It claims no legal compliance.\n"
    text += "".join(f"\n## {title}\n\n{body}" for title, body in sections.items())
    write_whole(folder.card, text.encode(errors="replace"))
    return folder.card


def _items(*texts: str) -> str:
    return "".join(f"- {markdown_text(text)}\n" for text in texts if text)


def _table(rows: Sequence[Sequence[str]]) -> str:
    header, *body = ([markdown_text(cell) for cell in row] for row in rows)
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *body))


def _start(summary: Facts, settings: Settings) -> str:
    sources = [settings.start_weights]
    if pretrained := summary.get(ORIGIN):
        sources += [f"the weights of {pretrained['source']} (SHA-256 {pretrained['sha256']})"]
    return ", laid over ".join(filter(None, sources)) or "random weights"


def _what_trained(settings: Settings) -> str:
    if settings.trainable == "lora":
        return f"Only LoRA's adapters, of rank {settings.lora_rank}, and the classifier trained."
    first = settings.trainable.partition("from=")[2]
    return first and f"Only the layers from {first} on trained."


def _data(summary: Facts, settings: Settings) -> str:
    images, fingerprint = summary["images"], summary["data_fingerprint"]
    noun = settings.task.noun
    alpha = f" with alpha {settings.dirichlet_alpha:g}" * (settings.split == "dirichlet")
    split = f"The split is {settings.split}{alpha}, over {settings.num_clients:,} clients."
    return _items(
        f"{settings.dataset}: {noun} of {settings.task.shape_in_words(images['shape'])}."
        + (fingerprint and f" Their fingerprint is {fingerprint}."),
        f"Classes: {', '.join(images['classes'])}.",
        f"Each device has its own {noun}." if settings.data_is_on_devices else split,
        f"About {settings.validation_share:.0%} of the training {noun} were held out for "
        "validation, unless the data has a set of its own.",
        "Duplicates are counted only in the log, under differential privacy."
        * (summary.get(DUPLICATES, {}) is None),
    )


def _robustness(summary: Facts, settings: Settings) -> str:
    result = result_lines(summary) if "samples" in summary else ["It was not tested."]
    if not settings.traits.is_classifier:
        return _items("None: it is no classifier, and its last layer is untrained.", *result)
    return _items(
        f"{settings.task.threat_model(settings)} "
        "No other attack was considered, nor poisoned data.",
        *result,
        "An attack bounds robust accuracy from above: a stronger one may find less.",
    )


def _contributions(layers: Sequence[str], lines: Sequence[Facts], settings: Settings) -> str:
    if settings.is_private:
        return _items("This is withheld, under differential privacy.")
    rounds = defaultdict[int, dict[tuple[int, int], list[int]]](dict)
    accounts = defaultdict[int, Account](Account)
    for line in lines:
        modules = zip(line["module_starts"], line["module_stops"], strict=True)
        for client, module in zip(line["clients"], modules, strict=True):
            rounds[client].setdefault(module, []).append(line["round"])
        for entry in line["energy"]["clients"]:
            accounts[entry["client"]].add([entry])
    rows = [
        ["client", "layers, and the rounds in which it trained them", "joules", "cost", "g CO2e"]
    ]
    for client, account in sorted(accounts.items()):
        trained = "; ".join(
            f"{'..'.join(dict.fromkeys([layers[start], layers[stop - 1]]))}: {_ranges(numbers)}"
            for (start, stop), numbers in sorted(rounds[client].items())
        )
        priced = account.priced(settings)
        figures = [quantity(priced[key]) for key in ("total_joules", "cost", "co2e_grams")]
        least = "" if priced["complete"] else "over "
        rows.append([str(client), trained or "none", *(least + each for each in figures)])
    return _table(rows)


def _ranges(numbers: Iterable[int]) -> str:
    """Write numbers as ranges, such as `1-3, 7` for 1, 2, 3 and 7."""
    runs = ([n for _, n in run] for _, run in groupby(enumerate(numbers), lambda p: p[1] - p[0]))
    return ", ".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)
