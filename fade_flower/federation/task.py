"""What is learnt from the data. Settings name a task, so it imports its parts only when asked.

A task supplies the layers and heads, the trainer, their costs, the strong attack for tests, and the
wording of the result. A new one is named in `settings/tasks.py`, which also holds its settings, and
its `Reader` in `app/data/readers.py`.
"""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from fade_flower.core.options.client import Traits
from fade_flower.core.options.topics import WITH_PGD
from fade_flower.errors import FadeError

if TYPE_CHECKING:
    from fade_flower.core.evaluation.accuracy import Attacker
    from fade_flower.core.evaluation.attackers import AttackChoice
    from fade_flower.core.models.architecture import Architecture
    from fade_flower.core.partition.costs import Costs
    from fade_flower.core.training.local import Trainer
    from fade_flower.federation.settings import Settings


class Task:
    """A task says what is learnt.

    This one classifies labelled images, and another overrides what differs.
    """

    reads_labels = True
    has_public_set = False
    """The server keeps `public-share` of the training images for itself."""
    keeps_state = False
    """Each client keeps something between its rounds."""
    traits = Traits()
    result_title = why_no_attack = ""
    """A task that is no classifier shows its result under this title."""
    noun = "images"
    strong_attack, strong_attack_has_radius = "autoattack", True
    checks_model = True
    """It may be anyone's, and so may mask its gradients, or answer by chance."""

    def clashes(self, settings: "Settings") -> Iterator[str]:
        yield from ()

    def architecture(self) -> type["Architecture"]:
        """Return the class of architecture, which gives a module its head."""
        from fade_flower.core.models.architecture import Architecture

        return Architecture

    def trainer(self) -> type["Trainer"]:
        """Return the class of trainer, which makes a client's batches and trains on them."""
        from fade_flower.core.training.local import Trainer

        return Trainer

    def costs(self, classifier: "Costs") -> "Costs":
        return classifier

    def check_attack(self, name: str) -> None:
        if name not in (*WITH_PGD, self.strong_attack):
            raise FadeError(
                f"--attack: for {self.noun}, choose {', '.join(WITH_PGD)} or {self.strong_attack}."
            )

    def attacker(self, attack: "AttackChoice", settings: "Settings", classes: int) -> "Attacker":
        return attack.attacker(classes, settings)

    def strong_facts(self, classes: int) -> dict[str, Any]:
        """Return what the report says of the strong attack."""
        from fade_flower.core.evaluation.attackers import autoattack_parts

        return {"attack_parts": autoattack_parts(classes)}

    def strong_samples(self, settings: "Settings") -> int:
        """Return how many examples the final test also gives to the strong attack."""
        return 0

    def wording(self, settings: "Settings", attack: str) -> dict[str, Any]:
        """Return a report's words: `noun`, what PGD has `attacked`, or an `attack_in_words`."""
        return {}

    def shape_in_words(self, shape: Sequence[int]) -> str:
        return "x".join(map(str, shape))

    def samples_in_words(self, shape: Sequence[int]) -> str:
        return f"{self.shape_in_words(shape)} {self.noun}"

    def threat_model(self, settings: "Settings") -> str:
        moved = "each pixel" if settings.threat == "linf" else "an image, in L2,"
        return (
            f"The attacker knows the model, and may move {moved} by {settings.radius:.4g}, where "
            "pixels have a range of 1."
        )
