"""The numbers of one local update, from the settings, the round and the cut."""

from dataclasses import dataclass

from fade_flower.settings import Settings
from fade_flower.training.pgd import Attack, Bounds

FINAL_RATE_SHARE = 0.1
FEATURE_RADIUS_SHARE = 0.4
HEAD_DECAY = 0.003


@dataclass(frozen=True)
class Recipe:
    attack: Attack
    learning_rate: float
    momentum: float
    weight_decay: float
    head_decay: float | None
    """Lambda. None for a module that ends the model, and so has no head."""


def learning_rate(settings: Settings, server_round: int) -> float:
    """Level, then falling in a line to a tenth, where it stays."""
    decay_rounds = settings.learning_rate_decay * settings.schedule_length
    if decay_rounds == 0:
        return settings.learning_rate
    left = min(1, max(0, settings.schedule_length - server_round + 1) / decay_rounds)
    return settings.learning_rate * (FINAL_RATE_SHARE + (1 - FINAL_RATE_SHARE) * left)


def radius_share(settings: Settings, server_round: int) -> float:
    ramp_rounds = settings.epsilon_ramp * settings.schedule_length
    return min(1, server_round / ramp_rounds) if ramp_rounds else 1


def recipe(
    settings: Settings,
    server_round: int,
    *,
    input_cut: str | None,
    output_cut: str | None,
    bounds: Bounds,
) -> Recipe:
    """For a module between two cuts; None stands for the pixels, or for the model's output."""
    # 2.5 radii in all reach any corner with room to turn. One step takes 1.25 (Wong et al., 2020).
    step_share = min(1.25, 2.5 / settings.attack_steps)
    if input_cut is None:
        radius, given = settings.radius, settings.attack_step_size
        step_size = step_share * radius if given is None else given
    else:
        radius = settings.feature_epsilon.at(input_cut, FEATURE_RADIUS_SHARE * settings.radius)
        step_size = settings.feature_step_size.at(input_cut, step_share * radius)
    share = radius_share(settings, server_round)
    return Recipe(
        attack=Attack(share * radius, share * step_size, settings.attack_steps, bounds),
        learning_rate=learning_rate(settings, server_round),
        momentum=settings.momentum,
        weight_decay=settings.weight_decay,
        head_decay=settings.head_decay.at(output_cut, HEAD_DECAY) if output_cut else None,
    )
