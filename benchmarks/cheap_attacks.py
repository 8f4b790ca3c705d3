"""Attacks for training, side by side on validation data. `docs/cheap-attacks.md` has the table.

python benchmarks/cheap_attacks.py OUT [FASHION_MNIST]
"""

import sys
from pathlib import Path

import pyautoattack
import torch

from fade_flower import load_model
from fade_flower.app.data.loading import load_data
from fade_flower.app.runs.folder import RunFolder
from finishing import finished, print_table

SAMPLES = 1000
WORK: dict[str, object] = {"dataset": "fashion-mnist", "strategy": "fedavg", "budgets": "full"}
WORK |= {"recipe": "textbook", "num-server-rounds": 80, "local-steps": 6}
WORK |= {"logit-adjustment": 1, "server-momentum": 0.6}
ATTACKS: dict[str, dict[str, object]] = {
    "pgd-10": {},
    "pgd-3": {"attack-steps": 3},
    "pgd-2": {"attack-steps": 2},
    "pgd-2-short": {"attack-steps": 2, "attack-step-share": 0.75},
    "pgd-1": {"attack-steps": 1},
    "n-fgsm": {"attack": "n-fgsm"},
    "n-fgsm-less-noise": {"attack": "n-fgsm", "attack-options": "noise = 1"},
    "pgd-1-then-3": {"attack-steps": 1, "final-attack-steps": 3},
    "pgd-1-then-4": {"attack-steps": 1, "final-attack-steps": 4},
}


def under_short_apgd(run: RunFolder) -> float:
    """AutoAttack's first two parts, with 50 iterations and 3 targets: a tenth of its time."""
    settings, cpu, model = run.read_settings(), torch.device("cpu"), load_model(run.path)
    images = load_data(settings).validation.sample(SAMPLES)
    pixels, labels = images.inputs(cpu).contiguous(), torch.tensor(images.labels)
    attack = pyautoattack.AutoAttack(model, norm="Linf", eps=settings.radius, seed=0, device=cpu)
    attack.attacks_to_run, attack.apgd_targeted.n_target_classes = ["apgd-ce", "apgd-t"], 3
    attack.apgd.n_iter = attack.apgd_targeted.n_iter = 50
    _, guesses = attack.run_standard_evaluation(pixels, labels, batch_size=100)
    return float((guesses == labels).float().mean())


def cells(name: str, out: Path, data_dir: str) -> list[str]:
    watched = {"data-dir": data_dir, "evaluate-every": 0, "evaluate-samples": SAMPLES}
    run = finished(out / name, WORK, watched, {"test-samples": 2}, ATTACKS[name])
    last, flops = run.read_metrics()[-1], run.read_summary()["costs"]["flops"]
    shares = [last[f"validation_{kind}_accuracy"] for kind in ("clean", "robust")]
    return [
        name,
        *(f"{100 * s:.1f}" for s in (*shares, under_short_apgd(run))),
        f"{flops / 1e12:.1f}",
    ]


if __name__ == "__main__":
    rows = [cells(name, Path(sys.argv[1]), "".join(sys.argv[2:])) for name in ATTACKS]
    print_table(["attack", "clean %", "PGD-20 %", "short APGD %", "TFLOP"], rows)
