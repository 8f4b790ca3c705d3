"""Learning an encoder without labels, as a task."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from fade_flower.core.options.client import Traits
from fade_flower.federation.task import Task

if TYPE_CHECKING:
    from fade_flower.core.models.architecture import Architecture
    from fade_flower.core.partition.costs import Costs
    from fade_flower.core.training.local import Trainer
    from fade_flower.federation.settings import Settings

USUAL_LOSS = "adversarial", "pgd", "head"


class Byol(Task):
    reads_labels, traits = False, Traits(is_classifier=False)
    has_public_set = keeps_state = True
    result_title = "Linear probe"
    why_no_attack = (
        "fedmkd trains an encoder, and no classifier to attack. Its probe's accuracy is in its "
        "summary.json. To train a classifier on it, give its run folder as start-weights."
    )

    def clashes(self, settings: "Settings") -> Iterator[str]:
        if settings.data_is_on_devices:
            yield "data-dir: fedmkd needs public images on the server, beside those of the devices"
        if (settings.objective, settings.attack, settings.module_loss) != USUAL_LOSS:
            yield "objective, attack and module-loss: fedmkd has a loss of its own"

    def architecture(self) -> type["Architecture"]:
        from fade_flower.methods.mkd.encoders import Encoders

        return Encoders

    def trainer(self) -> type["Trainer"]:
        from fade_flower.methods.mkd.client import ByolTrainer

        return ByolTrainer

    def costs(self, classifier: "Costs") -> "Costs":
        from fade_flower.methods.mkd.costs import ByolCosts

        return ByolCosts(classifier.architecture, classifier.options)
