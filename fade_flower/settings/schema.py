"""The settings model. `pyproject.toml` and `docs/settings.md` are tested against it."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Self

from pydantic import (
    BeforeValidator,
    ConfigDict,
    ValidationError,
    model_validator,
)
from pydantic_core import ErrorDetails

from fade_flower.errors import FadeError, did_you_mean
from fade_flower.settings import presets, tasks, values
from fade_flower.settings.clashes import clashes
from fade_flower.settings.fields import (
    BudgetShares,
    ByCut,
    Channels,
    ColumnName,
    Count,
    Number,
    PathText,
    Radius,
    Scalar,
    Size,
    StepRange,
    Switch,
    explained,
    listed,
    setting,
)
from fade_flower.settings.pretrained import pretrained_recipe
from fade_flower.settings.values import AUTO, one_of

if TYPE_CHECKING:
    from fade_flower.task import Task

STRATEGIES = tuple(presets.PRESETS)
OBJECTIVES, ATTACKS = ("adversarial", "trades", "mart", "freelb"), ("pgd", "n-fgsm")
THREATS = ("linf", "l2")
# The guard raises the attack's steps to no more than this.
GUARD_STEPS = 10
OPTIMIZERS, SCHEDULES = (AUTO, "sgd", *presets.RATES), ("linear", "cosine", "constant")
AGGREGATIONS = ("mean", "fednova", "median", "trimmed-mean")
NORM_SHARINGS = ("mean", "local", "measured", "dual", "local-dual")
ATTACKED, MODULE_LOSSES = ("features", "pixels"), ("head", "model", "best")
GREY_DATASETS = ("fashion-mnist-sample", "fashion-mnist", "mnist")
OWN_DATASETS, GIVEN_SPLITS = ("folder", "table"), ("by-folder", "by-column")
DATASETS = (*GREY_DATASETS, "cifar10", "cifar100", *OWN_DATASETS)
SPLITS = ("skew", "iid", "dirichlet", *GIVEN_SPLITS)
MODELS = ("cnn7-small", "cnn7", "vgg11", "vgg16", "resnet18", "resnet34", "vit-small")
NORMS, HEADS = ("batch", "group", "none"), ("grid", "global")
DEVICES = ("auto", "cpu", "cuda")
FLEETS = ("orin-nano", "orin-nx", "agx-orin", "raspberry-pi-5", "mixed")
ALLOCATIONS = ("none", "shared", "per-device")
COMPRESSIONS, ENCRYPTIONS = ("none", "float16", "int8", "int4"), ("none", "ckks")

strategy_name = values.shipped_or_own(
    STRATEGIES, "a class. For Mine in strategies/mine.py, write 'strategies.mine:Mine'"
)
model_name = values.model_name(
    MODELS, "a function. For build() in my_model.py in the app folder, write 'my_model:build'"
)
split_name = values.shipped_or_own(
    SPLITS, "a partitioner. Write it like 'flwr_datasets.partitioner:IidPartitioner'"
)
A_CLASS = "a class. For Mine in mine.py in the app folder, write 'mine:Mine'"
Options = Annotated[str, BeforeValidator(values.options_text)]


class Settings(tasks.TaskSettings):
    model_config = ConfigDict(
        alias_generator=lambda name: name.replace("_", "-"), extra="forbid", frozen=True
    )

    strategy: Annotated[str, BeforeValidator(strategy_name)] = setting(
        "fade", f"{listed(STRATEGIES)}, or `package.module:Class`."
    )
    strategy_options: Options = setting(
        "", "That class's own arguments, as inline TOML: `eta = 0.01, tau = 0.001`."
    )
    budgets: BudgetShares = setting(
        "20%:full, 80%:2-modules", "Shares of the clients, and what each can afford."
    )
    round_time: Number = setting(
        0, "For `fade-auto`: most seconds for a client's round, by the `fleet-file`. 0: any.", ge=0
    )
    num_clients: Count = setting(100, "Clients in the federation.", ge=1, le=1_000_000)
    clients_per_round: Count = setting(10, "Clients sampled each round.", ge=1)
    growing_cohort: bool = setting(
        False,
        "One more for each device beyond `num-clients`. On a fleet, true unless you set those.",
    )
    num_server_rounds: Count = setting(60, "Rounds in all.", ge=1, le=1_000_000)
    seed: Count = setting(0, "Decides the split, the weights and every draw.", ge=0, lt=2**32)

    aggregation: Annotated[str, BeforeValidator(one_of(AGGREGATIONS))] = setting(
        AUTO, f"How updates combine: {listed(AGGREGATIONS)}. `auto`: the strategy's."
    )
    trim_share: Number = setting(
        0.2, "For `trimmed-mean`: the share of values dropped at each end.", gt=0, lt=0.5
    )
    server_momentum: Number = setting(
        AUTO, "Momentum of the server's step. `auto`: 0, or the strategy's.", ge=0, lt=1
    )
    norm_sharing: Annotated[str, BeforeValidator(one_of(NORM_SHARINGS))] = setting(
        AUTO, f"What becomes of BatchNorm: {listed(NORM_SHARINGS)}. `auto`: the strategy's."
    )

    dataset: Annotated[str, BeforeValidator(one_of(DATASETS))] = setting(
        "fashion-mnist-sample", f"{listed(DATASETS)}."
    )
    data_dir: PathText = setting("", "Where the data lies. Empty: download to the user's cache.")
    file_column: ColumnName = setting("", "For `table`: the column of files. Empty: by its name.")
    label_column: ColumnName = setting("", "The same for the column of labels.")
    client_column: ColumnName = setting("", "The same for a column that gives the split.")
    image_size: Size = setting(AUTO, "For own images: `32`, or `48x64` (height x width).")
    channels: Channels = setting(AUTO, "For own images: 1 for grey, 3 for colour.")
    augment: Switch = setting(AUTO, "Random crops and flips. `auto`: for `cifar10` and `cifar100`.")
    split: Annotated[str, BeforeValidator(split_name)] = setting(
        "skew",
        f"How images are dealt to clients: {listed(SPLITS)}, or a partitioner as "
        "`package.module:Class`. For a table with a client column, `by-column` unless you set it.",
    )
    split_options: Options = setting("", "A partitioner's arguments, as inline TOML: `alpha = 1`.")
    dirichlet_alpha: Number = setting(
        0.5, "For `dirichlet`: smaller is more uneven.", ge=0.001, le=1_000_000
    )
    validation_share: Number = setting(
        0.1, "Share of the training images that is held out for validation.", gt=0, le=0.5
    )
    public_share: Number = setting(
        0.2, "For `fedmkd`: share of the rest that is the server's public set.", gt=0, le=0.9
    )

    model: Annotated[str, BeforeValidator(model_name)] = setting(
        "cnn7-small",
        f"{listed(MODELS)}, `timm:NAME`, `torchvision:NAME`, `hf:NAME`, `hf:FOLDER`, "
        "or `package.module:function`.",
    )
    model_options: Options = setting(
        "", "More arguments for the library or the function, as inline TOML: `drop_rate = 0.1`."
    )
    pretrained: Switch = setting(AUTO, "Start from published weights. `auto`: if there are any.")
    trainable: Annotated[str, BeforeValidator(values.trainable)] = setting(
        "all", "Which weights train: `all`, `lora`, or `from=LAYER`."
    )
    lora_rank: Count = setting(8, "For `lora`: the rank of each adapter.", ge=1, le=4096)
    norm: Annotated[str, BeforeValidator(one_of(NORMS))] = setting(
        "batch", f"Normalisation after each convolution: {listed(NORMS)}."
    )

    start_weights: PathText = setting("", "A run folder or a safetensors file to start from.")
    fresh_layers: Annotated[str, BeforeValidator(values.names)] = setting(
        "", "Layers that do not take `start-weights`, such as `stem, fc`."
    )

    merge_frozen_layers: bool = setting(
        False, "A frozen layer joins the one before it, so that no cut falls there."
    )

    objective: Annotated[str, BeforeValidator(values.shipped_or_own(OBJECTIVES, A_CLASS))] = (
        setting(
            AUTO, f"The loss: {listed(OBJECTIVES)}, or `package.module:Class`. `auto`: the first."
        )
    )
    objective_options: Options = setting("", "Its arguments, as inline TOML: `beta = 3`.")
    module_loss: Annotated[str, BeforeValidator(one_of(MODULE_LOSSES))] = setting(
        AUTO,
        "A module's loss is its `head`'s, the whole `model`'s, or the `best` that its budget "
        "allows. `auto`: the strategy's.",
    )
    optimizer: Annotated[str, BeforeValidator(one_of(OPTIMIZERS))] = setting(
        AUTO,
        "`sgd`, `adamw` or `relative-adamw`. Its state starts afresh each round. `auto`: `sgd`.",
    )
    local_steps: StepRange = setting(
        4, "Steps of a client in a round. With a range, `2..8`, each client draws its own."
    )
    local_epochs: Count = setting(
        0, "Passes over a client's images in a round. 0: go by `local-steps`.", ge=0, le=1000
    )
    batch_size: Count = setting(50, "Images in a step.", ge=2, le=65_536)
    learning_rate: Number = setting(
        0.07, "The highest rate. Left alone, 0.001 for `adamw` and 0.03 for `relative-adamw`.", gt=0
    )
    classifier_rate: Number = setting(
        1, "A factor on that rate for the linear layer that gives the logits.", gt=0, le=1000
    )
    momentum: Number = setting(0.9, "SGD's momentum, or AdamW's first beta.", ge=0, lt=1)
    weight_decay: Number = setting(0.0001, "Weight decay on the backbone.", ge=0)
    gradient_clip: Number = setting(
        0,
        "The longest that a step's gradient may be, in L2. 0: any. Left alone, 1 for `heterofl` "
        "and `fedrolex`.",
        ge=0,
    )
    proximal_mu: Number = setting(
        AUTO, "FedProx's pull towards the server's weights. `auto`: 0, or the strategy's.", ge=0
    )
    output_decay: Number = setting(
        AUTO, "FedProphet's penalty on a module's output. `auto`: 0, or the strategy's.", ge=0
    )
    logit_adjustment: Number = setting(
        AUTO,
        "Weight of a client's log label shares in its logits. `auto`: 0, or the strategy's.",
        ge=0,
        le=10,
    )
    schedule_rounds: Count = setting(
        0, "Length of the schedules below. 0: `num-server-rounds` when the run starts.", ge=0
    )
    learning_rate_schedule: Annotated[str, BeforeValidator(one_of(SCHEDULES))] = setting(
        "linear", f"How the rate falls: {listed(SCHEDULES)}."
    )
    learning_rate_warmup: Number = setting(
        0, "First share of the schedule, over which the rate rises from 0.", ge=0, lt=1
    )
    learning_rate_decay: Number = setting(
        0.4, "For `linear`: last share of it, over which the rate falls to a tenth.", ge=0, le=1
    )
    epsilon_delay: Number = setting(
        0, "First share of the schedule, in which clients train on clean images.", ge=0, lt=1
    )
    epsilon_ramp: Number = setting(
        0.15,
        "Share of the schedule after that, over which all radii grow to full size.",
        ge=0,
        le=1,
    )
    local_steps_decay: Number = setting(
        AUTO, "Local steps fall by this factor a period. `auto`: 1, or the strategy's.", gt=0, le=1
    )
    attack_steps_decay: Number = setting(
        1, "PGD's steps in training fall by this factor a period.", gt=0, le=1
    )
    decay_period: Count = setting(0, "That period, in rounds. 0: the whole schedule.", ge=0)

    threat: Annotated[str, BeforeValidator(values.threat)] = setting(
        "linf", "The norm of all attacks, in training and in evaluation: `linf` or `l2`."
    )
    epsilon: Radius = setting(
        AUTO,
        "Their radius, for pixels in [0, 1]. `auto`: 8/255 in `linf` and 0.5 in `l2`, "
        "or 0.15 and 1 for the MNIST family.",
    )
    train_epsilon: Radius = setting(AUTO, "That radius in training alone. `auto`: `epsilon`.")
    attack_on: Annotated[str, BeforeValidator(one_of(ATTACKED))] = setting(
        AUTO, "A module's `features`, or the `pixels` through its prefix. `auto`: the strategy's."
    )
    attack: Annotated[str, BeforeValidator(values.shipped_or_own(ATTACKS, A_CLASS))] = setting(
        "pgd", f"The attack in training: {listed(ATTACKS)}, or `package.module:Class`."
    )
    attack_options: Options = setting("", "Its arguments, as inline TOML.")
    attack_steps: Count = setting(10, "Its steps. Left alone, 1 for `n-fgsm`.", ge=1, le=10_000)
    final_attack_steps: Count = setting(
        0, "Its steps in the last share of the schedule. 0: no others.", ge=0, le=10_000
    )
    final_attack_share: Number = setting(0.2, "That share.", gt=0, le=1)
    collapse_guard: bool = setting(
        False, "If robustness collapses, go back to the last good validation and raise the steps."
    )
    attack_step_share: Radius = setting(
        AUTO, "The length of a step, in radii. `auto`: 2.5 over all steps, and at most 1.25."
    )
    attack_step_size: Radius = setting(
        AUTO, "That length on pixels, as a number. `auto`: by `attack-step-share`."
    )
    feature_epsilon: ByCut = setting(
        AUTO, "Per cut: radius on features. `auto`: 0.4 of the pixels'."
    )
    feature_step_size: ByCut = setting(
        AUTO, "Per cut: the length of a step on features. `auto`: by `attack-step-share`."
    )
    head: Annotated[str, BeforeValidator(one_of(HEADS))] = setting(
        "grid", "A head averages a feature map down to a small `grid`, or to one `global` cell."
    )
    head_decay: ByCut = setting(AUTO, "Per cut: lambda, the penalty on the head. `auto`: 0.003.")

    evaluate_every: Count = setting(10, "Rounds between validations. 0: only at the end.", ge=0)
    evaluate_samples: Count = setting(500, "Most images in a validation. 0: all.", ge=0)
    evaluate_beside: bool = setting(False, "The server validates while the next round trains.")
    test_samples: Count = setting(0, "Most images in the final test. 0: all.", ge=0)

    fleet_file: Annotated[str, BeforeValidator(values.shipped_or_path(FLEETS))] = setting(
        "", f"The kinds of devices: a TOML file, or {listed(FLEETS)}."
    )
    allocation: Annotated[str, BeforeValidator(one_of(ALLOCATIONS))] = setting(
        "none", "Chooses frequency, transmit power and steps: `none`, `shared`, `per-device`."
    )
    time_weight: Number = setting(
        10, "For `allocation`: the joules that a second is worth.", ge=0.001, le=1e6
    )
    energy_cap: Number = setting(
        0, "For `allocation`: most joules for a device's work in a round. 0: no cap.", ge=0
    )
    energy_price: Number = setting(0.29, "The cost of a kWh, by default in euros.", ge=0, le=1e9)
    carbon_intensity: Number = setting(252, "Grams of CO2e for a kWh.", ge=0, le=1e9)

    dp_noise_multiplier: Number = setting(
        0, "Turns on differential privacy: the noise, in clipping norms.", ge=0, le=1e6
    )
    dp_epsilon: Number = setting(
        0, "The run stops before it passes this. Alone, it chooses the noise.", ge=0, le=1e6
    )
    dp_delta: Number = setting(
        0, "0: 0.00001, or `num-clients` to the power -1.1 if that is less.", ge=0, lt=1
    )
    dp_clipping_norm: Number = setting(
        0.3, "The longest that a client's whole update may be, in L2.", ge=1e-6, le=1e6
    )
    dp_clipping_quantile: Number = setting(
        0, "Adapts that norm, until this share of updates is within it. 0: fixed.", ge=0, lt=1
    )
    secure_aggregation: bool = setting(False, "The server sees only sums of 3 or more updates.")
    encryption: Annotated[str, BeforeValidator(one_of(ENCRYPTIONS))] = setting(
        "none", "With `ckks`, the server adds encrypted updates, and a key holder opens their sums."
    )
    secure_range: Number = setting(
        64, "For both: how far a value may move in a round. Larger is coarser.", ge=1, le=1e6
    )
    withdrawn: Annotated[str, BeforeValidator(values.client_numbers)] = setting(
        "", "Clients that take no part, such as `3, 17`."
    )
    keep_every: Count = setting(
        0, "Rounds between the checkpoints that are kept for `fade withdraw`. 0: none.", ge=0
    )

    device: Annotated[str, BeforeValidator(one_of(DEVICES))] = setting(
        "auto", f"{listed(DEVICES)}. `auto` takes a GPU if there is one."
    )
    fast_path: bool = setting(True, "False trains with the plain reference update.")
    bfloat16_attack: bool = setting(
        True, "Simulated clients and devices' GPUs attack in bfloat16, where the hardware has it."
    )
    skip_tactics: bool = setting(
        True, "Simulated clients skip the slower steps by which a device keeps to its budget."
    )
    cuda_graphs: bool = setting(True, "Simulated clients on a GPU replay their step as one graph.")
    compile: Switch = setting(AUTO, "Compile that graph's attack. `auto`: if the run repays it.")
    clients_at_once: Count = setting(
        0, "On a simulated node. 0: one for each core, or up to 8 on a GPU.", ge=0, le=256
    )
    client_timeout: Number = setting(
        1800, "Seconds that a client may take before the round goes on without it.", gt=0, le=86_400
    )
    round_deadline: Number = setting(
        300, "Seconds after which a round of devices ends, once it has `min-replies`.", gt=0
    )
    min_replies: Count = setting(
        0,
        "Updates without which a round does not count. 0: it waits for half, and needs one.",
        ge=0,
    )
    max_samples: Count = setting(
        0, "Most images that one device counts for. 0: 2 to 10 times the round's median.", ge=0
    )
    compression: Annotated[str, BeforeValidator(one_of(COMPRESSIONS))] = setting(
        "none", f"How weights and their changes travel in training: {listed(COMPRESSIONS)}."
    )
    half_transfer: bool = setting(False, "The same as `compression = 'float16'`.")
    report: bool = setting(True, "Write `report.html` when the run ends.")
    tensorboard: bool = setting(False, "Log to `tensorboard/` in the run folder. Needs the extra.")
    output_dir: PathText = setting("", "The run folder. Empty: a new one under `runs/`.")
    resume: bool = setting(False, "Carry on the run in `output-dir`.")

    @model_validator(mode="before")
    @classmethod
    def _take_preset(cls, given: Mapping[str, object]) -> Mapping[str, object]:
        if steps := presets.ATTACK_STEPS.get(values.plain_name(given.get("attack"))):
            given = {"attack-steps": steps, **given}
        recipe = tasks.task_defaults(given) | pretrained_recipe(given)
        given = {**given, **{k: v for k, v in recipe.items() if values.is_auto(given.get(k))}}
        name = values.plain_name(given.get("strategy"))
        given = {**presets.left_alone(name, given), **given}
        parts = presets.PLAIN | presets.PRESETS.get(name, {})
        if values.plain_name(given.get("allocation")) == "per-device":
            parts |= {"aggregation": "fednova"}  # It corrects for the unequal steps.
        if rate := presets.RATES.get(values.plain_name(given.get("optimizer"))):
            given = {"learning-rate": rate, **given}
        return {**given, **{k: v for k, v in parts.items() if values.is_auto(given.get(k))}}

    @model_validator(mode="after")
    def _agree(self) -> Self:
        for clash in clashes(self):
            raise ValueError(clash)
        return self

    @classmethod
    def read(cls, given: Mapping[str, object]) -> Self:
        """Validate, or raise one FadeError that names every wrong setting."""
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            raise FadeError("\n".join(map(_explain, error.errors()))) from None

    def written(self) -> dict[str, Scalar]:
        """The settings as Flower's run config and TOML hold them."""
        return self.model_dump(by_alias=True)

    @property
    def radius(self) -> float:
        if self.epsilon is not None:
            return self.epsilon
        grey, colour = (1, 0.5) if self.threat == "l2" else (0.15, 8 / 255)
        return float(grey if self.dataset in GREY_DATASETS else colour)

    @property
    def training_radius(self) -> float:
        return self.radius if self.train_epsilon is None else self.train_epsilon

    @property
    def most_attack_steps(self) -> int:
        return max(self.attack_steps, self.final_attack_steps, GUARD_STEPS * self.collapse_guard)

    @property
    def augments(self) -> bool:
        return self.dataset.startswith("cifar") if self.augment is None else self.augment

    @property
    def data_is_on_devices(self) -> bool:
        return self.has_own_images and not self.data_dir

    @property
    def has_own_images(self) -> bool:
        """The user's, as against a published dataset."""
        return self.dataset in OWN_DATASETS

    @property
    def data_gives_split(self) -> bool:
        return self.split in GIVEN_SPLITS

    @property
    def has_partitioner(self) -> bool:
        return self.split not in SPLITS

    @property
    def reads_clients(self) -> bool:
        """The data says whose each image is, and the split goes by that or may do so."""
        has_column = self.dataset == "table" and bool(self.client_column)
        return self.data_gives_split or (has_column and self.has_partitioner)

    @property
    def schedule_length(self) -> int:
        return self.schedule_rounds or self.num_server_rounds

    @property
    def chooses_loss(self) -> bool:
        """The planner says, for each budget, whether its modules have heads."""
        return self.module_loss == "best"

    @property
    def has_library_model(self) -> bool:
        return self.model.partition(":")[0] in values.LIBRARIES

    @property
    def is_pretrained(self) -> bool:
        return self.has_library_model and self.pretrained is not False

    @property
    def is_personal(self) -> bool:
        """Each client has a model of its own, and is tested on its own held-out images."""
        return self.keeps_norms or self.has_dual_norms

    @property
    def keeps_norms(self) -> bool:
        """BatchNorm's scale and shift stay on each client."""
        return self.norm_sharing in ("local", "local-dual")

    @property
    def has_dual_norms(self) -> bool:
        """BatchNorm has statistics for clean images, and others for attacked ones."""
        return self.norm_sharing in ("dual", "local-dual")

    @property
    def task(self) -> "Task":
        return tasks.task_of(self.strategy, self.modality)

    @property
    def keeps_state(self) -> bool:
        """Each client keeps something between its rounds."""
        return self.keeps_norms or self.task.keeps_state

    @property
    def is_private(self) -> bool:
        return bool(self.dp_noise_multiplier or self.dp_epsilon)

    @property
    def is_encrypted(self) -> bool:
        return self.encryption != "none"

    @property
    def hidden_by(self) -> str:
        """The setting by which the server sees only sums of updates. Empty if it sees each."""
        return "encryption" if self.is_encrypted else "secure-aggregation" * self.secure_aggregation

    @property
    def sends_changes(self) -> bool:
        """Clients send how far each tensor has moved, in place of the tensor."""
        return self.is_private or bool(self.hidden_by)

    @property
    def wire_format(self) -> str:
        return "float16" if self.half_transfer else self.compression

    @property
    def quantised_bits(self) -> int:
        return {"int8": 8, "int4": 4}.get(self.compression, 0)

    @property
    def withdrawn_clients(self) -> frozenset[int]:
        return frozenset(int(word) for word in self.withdrawn.split(",") if word)

    @property
    def least_updates(self) -> int:
        """Without these, a round does not count. Under DP no client may decide for another."""
        return 0 if self.is_private else max(1, self.min_replies)

    def replies_awaited(self, asked: int) -> int:
        """A round of devices goes on past `round-deadline` until it has this many."""
        return 0 if self.is_private else self.min_replies or math.ceil(asked / 2)

    def validates(self, server_round: int) -> bool:
        is_due = self.evaluate_every > 0 and server_round % self.evaluate_every == 0
        return is_due or server_round == self.num_server_rounds

    def resolved(self) -> Self:
        """Pin what depends on other settings, so that extending the run cannot move it."""
        pinned = {"epsilon": self.radius, "schedule_rounds": self.schedule_length}
        return self.model_copy(update=pinned)


FIELDS = {str(field.alias): field for field in Settings.model_fields.values()}
DEFAULTS: dict[str, Scalar] = {key: field.default for key, field in FIELDS.items()}


def edited(config: Mapping[str, object]) -> dict[str, object]:
    """What an app's `pyproject.toml` has changed from the defaults."""
    return {key: value for key, value in config.items() if DEFAULTS.get(key) != value}


def _explain(error: ErrorDetails) -> str:
    key = str(error["loc"][0]) if error["loc"] else ""
    if error["type"] == "extra_forbidden":
        hint = did_you_mean(key, FIELDS) or " docs/settings.md lists them all."
        return f"{key}: no such setting.{hint}"
    reason = explained(error)
    return f"{key}: {reason}" if key else reason
