"""Classifying text, as a task. Settings name it, so it imports its parts only when asked."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from fade_flower.core.options.client import Traits
from fade_flower.federation.task import Task

if TYPE_CHECKING:
    from fade_flower.core.evaluation.accuracy import Attacker
    from fade_flower.core.evaluation.attackers import AttackChoice
    from fade_flower.core.models.architecture import Architecture
    from fade_flower.federation.settings import Settings

EDITS = "edits"
# No random start, even N-FGSM's widest, then moves a token's number in `inputs.py`.
MOST_RADII = {"l2": 4, "linf": 0.5}
OF_IMAGES = ("image-size", "channels", "file-column")
FOR_IMAGES = ("fedmkd", "heterofl", "fedrolex")


class Text(Task):
    noun = "texts"
    strong_attack, strong_attack_has_radius = EDITS, False
    checks_model = False
    # The norm after the embeddings stretches a shift about tenfold. Pixels' features get 0.4.
    traits = Traits(is_padded=True, feature_radius_share=4, size_setting="text-length")

    def clashes(self, settings: "Settings") -> Iterator[str]:
        if not settings.model.startswith("hf:"):
            yield "model: text needs an encoder, such as hf:distilbert/distilbert-base-uncased"
        if not (
            settings.dataset == "table" or settings.loads_dataset or settings.data_is_on_devices
        ):
            yield "dataset: text comes from a table. Set dataset to 'table', and data-dir"
        for key in (key for key in OF_IMAGES if settings.written()[key] not in ("auto", "")):
            yield f"{key}: it has no meaning for text"
        if settings.augments or settings.cuda_graphs:
            yield f"{'augment' if settings.augments else 'cuda-graphs'}: for text it must be false"
        if settings.preset in FOR_IMAGES:
            yield f"strategy: {settings.strategy} works only with images. Try fade-auto"
        if max(settings.radius, settings.training_radius) > (most := MOST_RADII[settings.threat]):
            yield f"epsilon: on embeddings, in {settings.threat}, it can be at most {most}"

    def architecture(self) -> type["Architecture"]:
        from fade_flower.methods.text.encoders import TextArchitecture

        return TextArchitecture

    def shape_in_words(self, shape: Sequence[int]) -> str:
        return f"at most {shape[0]} tokens"

    def samples_in_words(self, shape: Sequence[int]) -> str:
        return f"texts of {self.shape_in_words(shape)}"

    def attacker(self, attack: "AttackChoice", settings: "Settings", classes: int) -> "Attacker":
        if attack.name != EDITS:
            return super().attacker(attack, settings, classes)
        from fade_flower.methods.text.edits import Edits

        return Edits(settings.edit_count, settings.edit_queries)

    def strong_facts(self, classes: int) -> dict[str, Any]:
        return {}

    def strong_samples(self, settings: "Settings") -> int:
        return settings.edit_samples

    def wording(self, settings: "Settings", attack: str) -> dict[str, Any]:
        usual = {"noun": self.noun, "attacked": "on the embeddings"}
        if attack != EDITS:
            return usual
        return usual | {"attack_in_words": edits_in_words(settings)}

    def threat_model(self, settings: "Settings") -> str:
        return (
            "One attacker knows the model, and may move a text's word embeddings by "
            f"{settings.radius:.4g} in {settings.threat}, which nobody can type. Another sees only "
            f"its logits, and makes {edits_in_words(settings)}."
        )


def edits_in_words(settings: "Settings") -> str:
    return (
        f"up to {settings.edit_count} typed edits (typos, dropped or swapped words), chosen "
        f"greedily in {settings.edit_queries} queries"
    )
