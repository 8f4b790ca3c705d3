"""The rows of each experiment. A row is one call of `fade compare`, and experiments share some."""

from dataclasses import dataclass, replace
from pathlib import Path

HERE = Path(__file__).parent


def base_config(size: str, dataset: str) -> Path:
    """Return the file with the settings that all rows of this size and dataset share."""
    return HERE.parent / size / f"{dataset}.toml"


@dataclass(frozen=True)
class Row:
    config: str
    """A file in this folder, without its suffix."""
    dataset: str = "fashion-mnist"
    changes: tuple[tuple[str, str], ...] = ()
    rate_of: "Row | None" = None
    """The row whose learning rate it takes. Without one, it searches for its own."""

    @property
    def name(self) -> str:
        return " ".join([Path(self.config).name, *map("=".join, self.changes)])

    def but(self, key: str, value: object) -> "Row":
        """The same row with one setting changed, and nothing tuned again."""
        return replace(self, changes=((key, str(value)),), rate_of=self)

    def on_cifar(self) -> "Row":
        return replace(self, dataset="cifar10", rate_of=self)


def rows_in(folder: str) -> list[Row]:
    return [Row(f"{folder}/{path.stem}") for path in sorted((HERE / folder).glob("*.toml"))]


FADE, PLUS, FEDDYNAT, JOINT = (
    Row(f"two-modules/{name}") for name in ("fade", "fade-plus", "feddynat", "fedavg")
)

SHARES = {
    0: FADE,
    **{
        share: replace(FADE, changes=(("budgets", f"{share}%:full,{100 - share}%:2-modules"),))
        for share in (20, 40, 70)
    },
    100: JOINT,
}
LAMBDAS = {
    value: FADE if value == 0.003 else FADE.but("head-decay", value)
    for value in (0.0001, 0.001, 0.003, 0.01, 0.1)
}

ROWS = {
    "ablation": [PLUS, *rows_in("ablation"), FADE],
    "lambda": list(LAMBDAS.values()),
    "share": [*SHARES.values(), FEDDYNAT],
    "main-fashion-mnist": rows_in("main"),
    "main-cifar10": [row.on_cifar() for row in rows_in("main")],
}
