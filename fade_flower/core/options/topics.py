"""The options of a client's training, by topic. Each is also a setting of the same name."""

from typing import Annotated

from pydantic import BaseModel, BeforeValidator

from fade_flower.core.options import values
from fade_flower.core.options.fields import (
    ByCut,
    Count,
    Number,
    Options,
    Radius,
    StepRange,
    listed,
    setting,
)
from fade_flower.core.options.values import AUTO, one_of

METHODS = {
    "awp": "fade_flower.methods.awp:Awp",
    "scaffold": "fade_flower.methods.scaffold:Scaffold",
}
"""These objectives are written on public names, and found as a user's own would be."""
OBJECTIVES, ATTACKS = ("adversarial", "trades", "mart", "freelb", *METHODS), ("pgd", "n-fgsm")
OPTIMIZERS = (AUTO, "sgd", "adamw", "relative-adamw")
SCHEDULES = ("linear", "cosine", "constant")
ATTACKED, MODULE_LOSSES = ("features", "pixels"), ("head", "model", "best")
WITH_PGD = ("cascade", "pgd")
"""The tests that any task has. They follow gradients, and give PGD's figure too."""
DEVICES = ("auto", "cpu", "cuda")
A_CLASS = "a class. For Mine in mine.py in the app folder, write 'mine:Mine'"


class Seed(BaseModel):
    seed: Count = setting(
        0, "The seed of the split, the starting weights and every random draw.", ge=0, lt=2**32
    )


class Training(BaseModel):
    objective: Annotated[str, BeforeValidator(values.shipped_or_own(OBJECTIVES, A_CLASS))] = (
        setting(
            AUTO,
            f"The training loss: {listed(OBJECTIVES)}, or your own as `package.module:Class`. "
            "`auto` is `adversarial`, unless the strategy has its own.",
        )
    )
    objective_options: Options = setting(
        "", "The objective's arguments, as inline TOML such as `beta = 3`."
    )
    module_loss: Annotated[str, BeforeValidator(one_of(MODULE_LOSSES))] = setting(
        AUTO,
        "Whether a module trains by the loss of its `head`, by that of the whole `model`, or by "
        "the `best` that its budget allows. `auto` leaves it to the strategy.",
    )
    optimizer: Annotated[str, BeforeValidator(values.shipped_or_own(OPTIMIZERS, A_CLASS))] = (
        setting(
            AUTO,
            "`sgd`, `adamw`, `relative-adamw`, or your own as `package.module:Class`. `auto` is "
            "`sgd`. Its state starts afresh in each round.",
        )
    )
    local_steps: StepRange = setting(
        AUTO,
        "How many steps a client takes in a round. With a range such as `2..8`, each client "
        "draws its own number. `auto` goes by [the recipe](recipes.md).",
    )
    local_epochs: Count = setting(
        0,
        "How many passes a client makes over its data in a round. With 0, `local-steps` decides.",
        ge=0,
        le=1000,
    )
    batch_size: Count = setting(
        AUTO,
        "How many examples go into a step. `auto` goes by [the recipe](recipes.md).",
        ge=2,
        le=65_536,
    )
    learning_rate: Number = setting(
        AUTO,
        "The clients' highest learning rate. `auto` goes by [the recipe](recipes.md).",
        gt=0,
    )
    classifier_rate: Number = setting(
        1, "A factor on the learning rate of the linear layer that gives the logits.", gt=0, le=1000
    )
    momentum: Number = setting(
        AUTO,
        "SGD's momentum, or AdamW's first beta. With 0, SGD has no state, which saves memory. "
        "`auto` is 0.9, or 0 for the single step of `one-step`.",
        ge=0,
        lt=1,
    )
    weight_decay: Number = setting(0.0001, "The weight decay of all layers but the heads.", ge=0)
    gradient_clip: Number = setting(
        AUTO,
        "The greatest L2 length of a step's gradient, where 0 sets no limit. `auto` goes by "
        "[the recipe](recipes.md).",
        ge=0,
    )
    proximal_mu: Number = setting(
        AUTO,
        "The strength of FedProx's pull towards the server's weights. `auto` is 0, unless the "
        "strategy has its own.",
        ge=0,
    )
    output_decay: Number = setting(
        AUTO,
        "The strength of FedProphet's penalty on a module's output. `auto` is 0, unless the "
        "strategy has its own.",
        ge=0,
    )
    logit_adjustment: Number = setting(
        AUTO,
        "How strongly training corrects for a client's mix of labels, where 1 is fully. `auto` "
        "is 0, unless the strategy has its own.",
        ge=0,
        le=10,
    )


class Schedule(BaseModel):
    schedule_rounds: Count = setting(
        0,
        "How many rounds the schedule spans. 0 takes `num-server-rounds` as it is when the run "
        "starts.",
        ge=0,
    )
    learning_rate_schedule: Annotated[str, BeforeValidator(one_of(SCHEDULES))] = setting(
        "linear", f"How the learning rate falls: {listed(SCHEDULES)}."
    )
    learning_rate_warmup: Number = setting(
        0, "The first share of the schedule, over which the learning rate rises from 0.", ge=0, lt=1
    )
    learning_rate_decay: Number = setting(
        0.4,
        "The last share of a `linear` schedule, over which the learning rate falls to a tenth.",
        ge=0,
        le=1,
    )
    epsilon_delay: Number = setting(
        0, "The first share of the schedule, in which clients train without an attack.", ge=0, lt=1
    )
    epsilon_ramp: Number = setting(
        0.15,
        "The share of the schedule after `epsilon-delay`, over which the attack's radius grows "
        "to its full size.",
        ge=0,
        le=1,
    )
    local_steps_decay: Number = setting(
        AUTO,
        "The factor by which local steps fall in each `decay-period`. `auto` is 1, unless the "
        "strategy has its own.",
        gt=0,
        le=1,
    )
    attack_steps_decay: Number = setting(
        1, "The factor by which the attack's steps fall in each `decay-period`.", gt=0, le=1
    )
    decay_period: Count = setting(
        0, "The period of those two decays, in rounds. 0 is the whole schedule.", ge=0
    )


class Attacks(BaseModel):
    threat: Annotated[str, BeforeValidator(values.threat)] = setting(
        "linf",
        "The norm of all attacks, in training and in evaluation: `linf` or `l2`. "
        "Another `modality` has its own default.",
    )
    epsilon: Radius = setting(
        AUTO,
        "The radius: how far an attack may move an input, with pixels in [0, 1]. `auto` is "
        "8/255 in `linf` and 0.5 in `l2`, or 0.15 and 1 for the MNIST family. Another `modality` "
        "has its own default.",
    )
    train_epsilon: Radius = setting(AUTO, "Another radius for training alone. `auto` is `epsilon`.")
    attack_on: Annotated[str, BeforeValidator(one_of(ATTACKED))] = setting(
        AUTO,
        "Whether training attacks a module's input `features`, or the `pixels` through the "
        "layers before it. `auto` leaves it to the strategy.",
    )
    attack: Annotated[str, BeforeValidator(values.shipped_or_own(ATTACKS, A_CLASS))] = setting(
        "pgd", f"The attack in training: {listed(ATTACKS)}, or your own as `package.module:Class`."
    )
    attack_options: Options = setting("", "The attack's own arguments, as inline TOML.")
    attack_steps: Count = setting(
        AUTO,
        "How many steps the attack takes in training. `auto` goes by [the recipe](recipes.md).",
        ge=1,
        le=10_000,
    )
    final_attack_steps: Count = setting(
        AUTO,
        "How many steps the attack takes towards the end of the run. 0 keeps `attack-steps`, as "
        "`auto` does if you set those.",
        ge=0,
        le=10_000,
    )
    final_attack_share: Number = setting(
        0.2, "The last share of the schedule, in which `final-attack-steps` holds.", gt=0, le=1
    )
    attack_step_share: Radius = setting(
        AUTO,
        "The length of an attack's step, in radii. `auto` spreads 2.5 radii over the steps, "
        "with at most 1.25 for one.",
    )
    attack_step_size: Radius = setting(
        AUTO,
        "The length of an attack's step on pixels, as a plain number. `auto` goes by "
        "`attack-step-share`.",
    )
    feature_epsilon: ByCut = setting(
        AUTO, "The radius of attacks on features, per cut. `auto` is 0.4 of the radius on pixels."
    )
    feature_step_size: ByCut = setting(
        AUTO,
        "The length of an attack's step on features, per cut. `auto` goes by `attack-step-share`.",
    )
    head_decay: ByCut = setting(
        AUTO,
        "The penalty on a head's weights, per cut. It is FADE's lambda, and `auto` is 0.003.",
    )


class Speed(BaseModel):
    device: Annotated[str, BeforeValidator(one_of(DEVICES))] = setting(
        "auto", f"Where to train: {listed(DEVICES)}. `auto` takes a GPU if there is one."
    )
    fast_path: bool = setting(
        True, "Use the quick forms of the update. Without them, the plain reference update trains."
    )
    bfloat16_attack: bool = setting(
        True,
        "Let simulated clients and devices' GPUs attack in bfloat16, where the hardware has it.",
    )
    bfloat16_update: bool = setting(
        True, "Let simulated clients that attack in bfloat16 compute their gradient in it too."
    )
    cuda_graphs: bool = setting(
        True, "Let simulated clients on a GPU replay their step as one CUDA graph."
    )
