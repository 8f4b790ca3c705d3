"""The numbers of one local update, from the settings, the round and the cut."""

import math
from dataclasses import dataclass, replace
from typing import Self

from fade_flower.core.options import values
from fade_flower.core.options.choices import Choice
from fade_flower.core.options.client import ClientOptions
from fade_flower.core.options.values import AUTO, MAX_STEPS
from fade_flower.core.seeds import rng
from fade_flower.core.training.attacks import PIXELS, AttackSpec, Bounds

FINAL_RATE_SHARE = 0.1
HEAD_DECAY = 0.003
FEDRBN_CLEAN_SHARE = 0.5
ADVERSARIAL = Choice("adversarial")


@dataclass(frozen=True)
class RoundRecipe:
    """Holds the numbers of one local update. Settings reach a training step only as these."""

    attack: AttackSpec
    learning_rate: float
    momentum: float
    weight_decay: float
    head_decay: float | None
    """Lambda. None for a module that ends the model, and so has no head."""
    proximal_mu: float = 0
    output_decay: float = 0
    clean_share: float = 0
    """The weight of the loss on clean inputs. The objective has the rest."""
    objective: Choice = ADVERSARIAL
    optimiser: str = "sgd"
    gradient_clip: float = 0
    classifier_rate: float = 1
    """A factor on the rate of the linear layer that gives the logits."""
    allows_bfloat16: bool = False
    """The weights' gradient may be computed in it. The weights and their step stay in float32."""

    def without_attack(self) -> Self:
        return replace(self, attack=replace(self.attack, radius=0, step_size=0), clean_share=0)

    def without_rates(self) -> Self:
        """Return what is the same in every round: a number that changes is 1, or 0 if off."""
        size = float(self.attack.radius > 0)
        return replace(
            self, attack=replace(self.attack, radius=size, step_size=size), learning_rate=1
        )

    def effective_steps(self, steps: int) -> float:
        """Return FedNova's a: how far these steps go on a constant gradient, in learning rates."""
        distance = velocity = 0.0
        for _ in range(steps):
            pull = self.learning_rate * self.proximal_mu * distance
            velocity = self.momentum * velocity + 1 - pull
            distance += velocity
        return distance


def fallen(steps: int, decay: float, options: ClientOptions, server_round: int) -> int:
    periods = (server_round - 1) / (options.decay_period or options.schedule_length)
    return max(1, round(steps * math.pow(decay, periods)))


def local_steps(options: ClientOptions, server_round: int, client: int, samples: int) -> int:
    """Return how many steps a client takes in this round.

    A client keeps its draw from a range for the whole run, as a device keeps its speed.
    """
    if options.local_epochs:
        steps = min(MAX_STEPS, options.local_epochs * max(1, samples // options.batch_size))
    elif (choices := options.local_steps).least == choices.most:
        steps = choices.most
    else:
        steps = int(rng(options.seed, "steps", client).integers(choices.least, choices.most + 1))
    return fallen(steps, options.local_steps_decay, options, server_round)


def attack_steps(options: ClientOptions, server_round: int) -> int:
    final_rounds = max(1, round(options.final_attack_share * options.schedule_length))
    if options.final_attack_steps and server_round > options.schedule_length - final_rounds:
        return options.final_attack_steps
    return fallen(options.attack_steps, options.attack_steps_decay, options, server_round)


def attack_step_share(options: ClientOptions, steps: int) -> float:
    # 2.5 radii in all reach any corner with room to turn. One step takes 1.25 (Wong et al., 2020).
    given = options.attack_step_share
    return min(1.25, 2.5 / steps) if given is None else given


def rate_share(options: ClientOptions, server_round: int) -> float:
    """Return the schedule's factor on a learning rate. Past the end it keeps its last value."""
    length, schedule = options.schedule_length, options.learning_rate_schedule
    warm_up, decay = options.learning_rate_warmup * length, options.learning_rate_decay * length
    share = min(1, server_round / warm_up) if warm_up else 1
    if schedule == "cosine" and (done := min(server_round, length) - 1 - warm_up) > 0:
        share *= (1 + math.cos(math.pi * done / (length - warm_up))) / 2
    elif schedule == "linear" and decay:
        left = min(1, max(0, length - server_round + 1) / decay)
        share *= FINAL_RATE_SHARE + (1 - FINAL_RATE_SHARE) * left
    return share


def learning_rate(options: ClientOptions, server_round: int) -> float:
    """Return the clients' rate. Under the server's Adam, the schedule is the server's."""
    share = 1 if options.sharing.has_adaptive_server else rate_share(options, server_round)
    return options.learning_rate * share


def first_attacking_round(options: ClientOptions) -> int:
    return 1 + round(options.epsilon_delay * options.schedule_length)


def costliest_round(options: ClientOptions) -> int:
    """Return the round by which costs are estimated."""
    first = first_attacking_round(options)
    rises = options.final_attack_steps > options.attack_steps
    return max(first, options.schedule_length) if rises else first


def radius_share(options: ClientOptions, server_round: int) -> float:
    ramp_rounds = options.epsilon_ramp * options.schedule_length
    if (rounds := 1 + server_round - first_attacking_round(options)) <= 0:
        return 0
    return min(1, rounds / ramp_rounds) if ramp_rounds else 1


def recipe(
    options: ClientOptions,
    server_round: int,
    *,
    input_cut: str | None = None,
    output_cut: str | None = None,
    bounds: Bounds = PIXELS,
    size_ratio: float = 1,
    least_steps: int = 0,
) -> RoundRecipe:
    """Return the recipe for a module between two cuts.

    None stands for the pixels, or for the model's output.

    Its input has `size_ratio` times as many values as an image.
    """
    steps = max(least_steps, attack_steps(options, server_round))
    step_share = attack_step_share(options, steps)
    if input_cut is None:
        radius, given = options.training_radius, options.attack_step_size
        step_size = step_share * radius if given is None else given
    else:
        usual = options.traits.feature_radius_share * options.training_radius
        usual *= math.sqrt(size_ratio) if options.threat == "l2" else 1  # The same for each value.
        radius = options.feature_epsilon.at(input_cut, usual)
        step_size = options.feature_step_size.at(input_cut, step_share * radius)
    share = radius_share(options, server_round)
    method = Choice(options.attack).with_options(values.options(options.attack_options))
    return RoundRecipe(
        attack=AttackSpec(
            share * radius,
            share * step_size,
            steps,
            bounds,
            options.threat,
            method,
            options.traits.is_padded,
        ),
        learning_rate=learning_rate(options, server_round),
        momentum=options.momentum,
        weight_decay=options.weight_decay,
        head_decay=options.head_decay.at(output_cut, HEAD_DECAY) if output_cut else None,
        proximal_mu=options.proximal_mu,
        output_decay=options.output_decay if output_cut else 0,
        clean_share=FEDRBN_CLEAN_SHARE if options.sharing.has_dual_norms else 0,
        objective=Choice(options.objective).with_options(values.options(options.objective_options)),
        optimiser="sgd" if options.optimizer == AUTO else options.optimizer,
        gradient_clip=options.gradient_clip,
        classifier_rate=1 if options.sharing.has_adaptive_server else options.classifier_rate,
        allows_bfloat16=options.bfloat16_update,
    )
