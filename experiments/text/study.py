"""The energy that federated fine-tuning of a text model takes. A second call carries on.

    python experiments/text/study.py cpu|paper TABLES OUT [KEY=VALUE ...]

It repeats the study of Woisetschläger et al. (2024, arXiv:2402.05968). Accuracies and bytes are
measured. All energy is modelled, for Jetson AGX Orins.
"""

import argparse
import json
import math
from pathlib import Path
from typing import Any

import fade_flower
from fade_flower.app.cli.plan_data import describe_plans
from fade_flower.app.launch.app_folder import merged
from fade_flower.app.runs.folder import RunFolder
from fade_flower.core.options.sources import read_pairs
from fade_flower.federation.settings.fleet_file import read_fleet
from fade_flower.methods.energy.model import network_joules
from fade_flower.methods.energy.totals import Account

HERE = Path(__file__).parent
FLEET, TARGET, ACCURACY = HERE / "orins.toml", 0.5, "validation_clean_accuracy"
SHARED = {"dataset": "table", "split": "dirichlet", "dirichlet-alpha": 1, "epsilon": 0}
SHARED |= {"strategy": "fedavg", "budgets": "full", "fleet-file": str(FLEET)}
SHARED |= {"edit-samples": 0, "report": False}
SOMETIMES = 5
NOISES = 0.03, 0.1, 0.3, 0.4, 0.5, 0.6
# Rank 1 is the nearest to the paper's 52,000 weights.
LORA_RANKS, SMALL_BUDGETS = {"cpu": 8, "paper": 1}, {"cpu": "96MiB", "paper": "768MiB"}

Given = dict[str, Any]
Record = dict[str, Any]


def privacy(size: str, noise: float) -> Given:
    given = {"dp-noise-multiplier": noise, "dp-delta": 1 / 16000}
    if size == "paper":
        return given | {"dp-clipping-norm": 3, "dp-clipping-quantile": 0.5}
    # Chosen on validation data at z = 0.1. Under an adaptive norm, the noise swamps the adapters.
    return given | {"dp-clipping-norm": 0.03 / noise}


def rows_of(size: str, changes: Given) -> dict[str, Given]:
    base: Given = merged(SHARED, HERE / f"{size}.toml", changes)
    lora = {"trainable": "lora", "lora-rank": LORA_RANKS[size]}
    examples = base["clients-per-round"] * base["batch-size"] * base["local-steps"]
    central: Given = {"num-clients": 1, "clients-per-round": 1, "split": "iid", "batch-size": 20}
    central |= {"local-steps": max(1, examples // 20), "momentum": 0.9, "server-momentum": 0}
    private = {f"federated, LoRA, z = {z}": lora | privacy(size, z) for z in NOISES}
    rows: dict[str, Given] = {
        "central, LoRA": central | lora,
        "federated, LoRA": lora,
        # The paper's rate. With so many steps in a round, it validates better than the recipe's.
        "central, all weights": central | {"learning-rate": 0.01},
        "federated, all weights": {},
        "FADE, all weights": {"strategy": "fade-auto", "budgets": SMALL_BUDGETS[size]},
        **private,
    }
    return {name: base | row for name, row in rows.items()}


def record_of(folder: RunFolder) -> Record:
    """All that the tables need, small enough to keep."""
    lines, summary, settings = folder.read_metrics(), folder.read_summary(), folder.read_settings()
    reached = next((line["round"] for line in lines if line.get(ACCURACY, 0) >= TARGET), None)
    spent = Account(entry for line in lines[:reached] for entry in line["energy"]["clients"])
    rounds = len(lines[:reached])
    clients = {client for line in lines[:reached] for client in line.get("clients", ())}
    frozen_bytes = len(clients) * describe_plans(settings)["whole_model"]["frozen_bytes"]
    validation = next(e for line in lines if (e := line["energy"].get("validation")))
    return {
        "accuracy": summary["clean_accuracy"],
        "samples": summary["samples"],
        "epsilon": (summary.get("privacy") or {}).get("epsilon"),
        "reached": reached,
        "rounds": rounds,
        "joules": spent.joules,
        "frozen_joules": network_joules(frozen_bytes, 0),
        "memory_bytes": summary["costs"]["peak_memory_bytes"],
        "is_central": settings.num_clients == 1,
        "cohort": settings.clients_per_round,
        "validation": {
            key: validation.get(key) for key in ("validation_joules", "simulated_seconds")
        },
    }


def measured(out: Path, name: str, given: Given) -> Record:
    place = out / name.replace(", ", "_").replace(" ", "-")
    if not (file := place.with_name(f"{place.name}.json")).exists():
        fade_flower.run(given, out=place, resume=True, runtime="local")
        file.write_text(json.dumps(record_of(RunFolder(place))) + "\n")
    return dict(json.loads(file.read_text()))


def parts_of(record: Record) -> tuple[float, float, float]:
    """The joules of computing, of the devices while they send and receive, and of the network."""
    joules = record["joules"]
    if record["is_central"]:  # It sends nothing.
        return joules["computing"], 0, 0
    return joules["computing"], joules["idle"] + joules["radio"], joules["communication"]


def energy_row(name: str, record: Record) -> list[str]:
    *_, network = parts = parts_of(record)
    return [
        *(name, f"{record['memory_bytes'] / 2**20:,.0f}", str(record["reached"] or "not reached")),
        *(f"{each:,.0f}" for each in (*parts, network and record["frozen_joules"])),
        *(f"{network / sum(parts):.0%}", f"{record['accuracy']:.1%}"),
    ]


def validation_rows(record: Record) -> list[list[str]]:
    """Until the target. The cohort waits for a validation, unless it trains beside it."""
    one, rounds, every = record["validation"], record["rounds"], SOMETIMES
    [kind] = read_fleet(str(FLEET)).kinds.values()
    waiting = record["cohort"] * (kind.idle_watts or 0) * one["simulated_seconds"]
    count = math.ceil(rounds / every)
    ways = {
        "only at the end": (1, 1),
        "every round": (rounds, rounds),
        f"every {every} rounds": (count, count),
        f"every {every} rounds, beside the next": (count, 1),
    }
    spent = {way: (n * one["validation_joules"], w * waiting) for way, (n, w) in ways.items()}
    training = sum(parts_of(record))
    return [
        [way, f"{own:,.0f}", f"{idle:,.0f}", f"{idle / (training + own + idle):.1%}"]
        for way, (own, idle) in spent.items()
    ]


def show(header: list[str], rows: list[list[str]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(row)} |")
    print()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("size", choices=LORA_RANKS)
    parser.add_argument("tables", type=Path, help="A folder with train.csv and test.csv.")
    parser.add_argument("out", type=Path)
    parser.add_argument("pairs", nargs="*", metavar="KEY=VALUE")
    asked = parser.parse_args()
    rows = rows_of(asked.size, {"data-dir": str(asked.tables.resolve()), **read_pairs(asked.pairs)})
    records = {name: measured(asked.out.resolve(), name, given) for name, given in rows.items()}
    private = {name: record for name, record in records.items() if record["epsilon"]}
    header = ["", "MiB", f"rounds to {TARGET:.0%}", "computing, J", "transfers, J", "network, J"]
    header += ["of that for frozen weights, J", "the network's share", "test accuracy"]
    show(header, [energy_row(name, r) for name, r in records.items() if name not in private])
    show(
        ["", "epsilon", f"rounds to {TARGET:.0%}", "test accuracy"],
        [
            [
                name,
                f"{r['epsilon']:,.0f}",
                str(r["reached"] or "not reached"),
                f"{r['accuracy']:.1%}",
            ]
            for name, r in private.items()
        ],
    )
    show(
        ["", "validating, J", "waiting, J", "the waiting's share"],
        validation_rows(records["federated, LoRA"]),
    )


if __name__ == "__main__":
    main()
