"""Every setting, by topic. A class is a section of `docs/settings.md`, named by its docstring.

A setting that the core reads is in `core/options/topics.py` instead, and fixed choices are in
`choices.py`. Each default is also listed in `pyproject.toml`, which a test checks.
"""

from typing import Annotated

from pydantic import (
    BaseModel,
    BeforeValidator,
    PlainValidator,
    TypeAdapter,
    ValidationError,
)

from fade_flower.core.options import topics as core
from fade_flower.core.options import values
from fade_flower.core.options.fields import (
    BudgetShares,
    ByteLimit,
    Channels,
    ColumnName,
    Count,
    NoneIsAuto,
    Number,
    Options,
    PathText,
    Size,
    Switch,
    listed,
    setting,
)
from fade_flower.core.options.values import AUTO, one_of
from fade_flower.federation.settings.choices import (
    AGGREGATIONS,
    ALLOCATIONS,
    COMPRESSIONS,
    DATASETS,
    DECODERS,
    ENCRYPTIONS,
    FLEETS,
    HEADS,
    HOLD_OUTS,
    KEEPS,
    LOGGERS,
    MODELS,
    NORM_SHARINGS,
    NORMS,
    RECIPES,
    SERVER_OPTIMIZERS,
    SPLITS,
    STRATEGIES,
)

strategy_name = values.shipped_or_own(
    STRATEGIES, "a class. For Mine in strategies/mine.py, write 'strategies.mine:Mine'"
)
model_name = values.model_name(
    MODELS, "a function. For build() in my_model.py in the app folder, write 'my_model:build'"
)
split_name = values.shipped_or_own(
    SPLITS, "a partitioner. Write it like 'flwr_datasets.partitioner:IidPartitioner'"
)


def dataset_name(value: object) -> str:
    if (name := str(value).strip()).lower().startswith("hf:"):
        if not name[3:]:
            raise ValueError("'hf:' names no dataset. Write it like 'hf:ylecun/mnist'")
        return values.hugging_face_name(name[3:].strip())
    advice = "a function. For load() in my_data.py in the app folder, write 'my_data:load'"
    return values.shipped_or_own(DATASETS, advice)(value)


def augmentation(value: object) -> bool | str | None:
    if ":" in str(value):
        return values.shipped_or_own((), "a function. Write it like 'my_data:augment'")(value)
    try:
        return None if values.is_auto(value) else TypeAdapter(bool).validate_python(value)
    except ValidationError:
        raise ValueError(f"give true, false, auto or 'module:function', not {value!r}") from None


def logger_names(value: object) -> str:
    parse = values.shipped_or_own(LOGGERS, "a class. Write it like 'my_logger:Mine'")
    return ", ".join(dict.fromkeys(map(parse, str(value).replace(",", " ").split())))


def parent_name(value: object) -> str:
    return one_of(STRATEGIES)(value) if value else ""


class Federation(core.Seed):
    """The federation"""

    strategy: Annotated[str, BeforeValidator(strategy_name)] = setting(
        "fade-auto",
        f"Who trains what: {listed(STRATEGIES)}, or your own as `package.module:Class`. If you "
        "name none, but set something that only modules with heads have, it is `fade`.",
    )
    parent_strategy: Annotated[str, BeforeValidator(parent_name)] = setting(
        "",
        "The shipped strategy whose settings [your own class](strategies.md#your-own) inherits. "
        "A new run fills it in.",
    )
    strategy_options: Options = setting(
        "", "The strategy's own arguments, as inline TOML such as `eta = 0.01, tau = 0.001`."
    )
    budgets: BudgetShares = setting(
        "20%:full, 80%:2-modules",
        "How much memory the clients have for training, such as `128MiB` for all, or "
        "`20%:1GiB, 80%:128MiB`. `full` is enough for the whole model, and `2-modules` cuts it "
        "in two.",
    )
    round_time: Number = setting(
        0,
        "Under `fade-auto`, the most seconds that a client's round may take on the devices of "
        "the `fleet-file`. 0 sets no limit.",
        ge=0,
    )
    round_traffic: ByteLimit = setting(
        0,
        "Under `fade-auto`, the most bytes that a client may download and upload in a round, such "
        "as `100MiB`. Frozen weights, which it gets only once, do not count. 0 sets no limit.",
    )
    num_clients: Count = setting(100, "How many clients the federation has.", ge=1, le=1_000_000)
    clients_per_round: Count = setting(
        10, "How many of the clients are sampled to train in each round.", ge=1
    )
    growing_cohort: bool = setting(
        False,
        "Sample one more client for each device that joins beyond `num-clients`. On a fleet "
        "this is on, unless you set `num-clients` or `clients-per-round`.",
    )
    num_server_rounds: Count = setting(
        AUTO,
        "How many rounds the run takes in all. `auto` goes by [the recipe](recipes.md).",
        ge=1,
        le=1_000_000,
    )


class Averaging(BaseModel):
    """[Averaging](strategies.md#parts)"""

    aggregation: Annotated[str, BeforeValidator(one_of(AGGREGATIONS))] = setting(
        AUTO,
        f"How the server combines updates: {listed(AGGREGATIONS)}. `auto` leaves it to the "
        "strategy.",
    )
    trim_share: Number = setting(
        0.2, "The share of the values that `trimmed-mean` drops at each end.", gt=0, lt=0.5
    )
    server_optimizer: Annotated[str, BeforeValidator(one_of(SERVER_OPTIMIZERS))] = setting(
        AUTO,
        f"How the server steps along the round's change: {listed(SERVER_OPTIMIZERS)}. `auto` goes "
        "by [the recipe](recipes.md).",
    )
    server_learning_rate: Number = setting(
        AUTO,
        "The rate of the server's step. `auto` is 1 for `sgd`, and the recipe's for Adam.",
        gt=0,
        le=1e6,
    )
    server_momentum: Number = setting(
        AUTO,
        "The momentum of the server's step, or Adam's first beta. `auto` is the recipe's for Adam, "
        "and else 0, unless the strategy has its own.",
        ge=0,
        lt=1,
    )
    norm_sharing: Annotated[str, BeforeValidator(one_of(NORM_SHARINGS))] = setting(
        AUTO,
        f"How clients share BatchNorm: {listed(NORM_SHARINGS)}. `auto` leaves it to the strategy.",
    )


class Data(BaseModel):
    """[Data](own-data.md)"""

    dataset: Annotated[str, BeforeValidator(dataset_name)] = setting(
        "fashion-mnist-sample",
        f"A published dataset, or your own as a `folder` or a `table`: {listed(DATASETS)}. It may "
        "also be `hf:NAME`, `hf:FOLDER` or [a function](own-data.md#datasets-from-python) as "
        "`package.module:function`.",
    )
    dataset_options: Options = setting(
        "",
        "Arguments for that function or for `load_dataset`, as inline TOML such as `name = 'a'`.",
    )
    data_dir: PathText = setting(
        "",
        "Where the data lies. If it is empty, a published dataset is downloaded to your cache, "
        "and your own data is taken to be on the devices.",
    )
    file_column: ColumnName = setting(
        "",
        "The column that names or holds each image. If it is empty, a usual name is looked for.",
    )
    label_column: ColumnName = setting(
        "",
        "The column of a table that holds the labels. If it is empty, a usual name is looked for.",
    )
    client_column: ColumnName = setting(
        "", "The column of a table that says which client holds each row."
    )
    image_size: Size = setting(
        AUTO,
        "The size to which your own images are scaled, such as `32`, or `48x64` for height and "
        "width.",
    )
    channels: Channels = setting(
        AUTO, "Whether your own images are read as grey (1) or in colour (3)."
    )
    decoder: Annotated[str, BeforeValidator(one_of(DECODERS))] = setting(
        "standard",
        "How [rare kinds of PNG and TIFF](own-data.md#how-folders-are-read) are read: as their "
        "`standard` says, or as `pillow` gives them, which is wrong for some.",
    )
    augment: Annotated[bool | str | None, PlainValidator(augmentation), NoneIsAuto] = setting(
        AUTO,
        "Crop and flip training images at random, or change each batch by [your own "
        "function](own-data.md#augmentation). `auto` crops and flips `cifar10` and `cifar100`.",
    )
    split: Annotated[str, BeforeValidator(split_name)] = setting(
        "skew",
        f"How the data is dealt to clients: {listed(SPLITS)}, or a partitioner as "
        "`package.module:Class`. A table with a client column takes `by-column` unless you set "
        "this.",
    )
    split_options: Options = setting(
        "", "A partitioner's arguments, as inline TOML such as `alpha = 1`."
    )
    dirichlet_alpha: Number = setting(
        0.5,
        "The concentration of the `dirichlet` split. A smaller one makes the clients' labels "
        "more unequal.",
        ge=0.001,
        le=1_000_000,
    )
    hold_out: Annotated[str, BeforeValidator(one_of(HOLD_OUTS))] = setting(
        "content",
        "What decides which of your own examples are [held out](own-data.md#held-out-sets): their "
        "`content`, or their `position`, which changes with the data.",
    )
    validation_share: Number = setting(
        0.1, "The share of the training data that is held out for validation.", gt=0, le=0.5
    )
    public_share: Number = setting(
        0.2,
        "Under `fedmkd`, the share of the training images that the server holds as its public set.",
        gt=0,
        le=0.9,
    )


class Model(BaseModel):
    """[The model](own-model.md)"""

    model: Annotated[str, BeforeValidator(model_name)] = setting(
        "cnn7-small",
        "A pretrained model as `timm:NAME`, `torchvision:NAME`, `hf:NAME` or `hf:FOLDER`, your "
        f"own as `package.module:function`, or one of {listed(MODELS)}.",
    )
    model_options: Options = setting(
        "",
        "More arguments for the model's library or function, as inline TOML such as `drop_rate "
        "= 0.1`.",
    )
    pretrained: Switch = setting(
        AUTO, "Start from the model's published weights. `auto` does so if there are any."
    )
    trainable: Annotated[str, BeforeValidator(values.trainable)] = setting(
        "all",
        "Which weights train: `all`, adapters with `lora`, or a layer and all after it with "
        "`from=LAYER`.",
    )
    lora_rank: Count = setting(8, "The rank of each LoRA adapter.", ge=1, le=4096)
    norm: Annotated[str, BeforeValidator(one_of(NORMS))] = setting(
        "batch", f"The normalisation after each convolution of a shipped model: {listed(NORMS)}."
    )
    start_weights: PathText = setting(
        "", "A run folder or a safetensors file whose weights the run starts from."
    )
    fresh_layers: Annotated[str, BeforeValidator(values.names)] = setting(
        "", "The layers that do not take `start-weights`, such as `stem, fc`."
    )


class Training(core.Training):
    """[Training](parts.md)"""

    recipe: Annotated[str, BeforeValidator(one_of(RECIPES))] = setting(
        AUTO,
        f"[Which defaults](recipes.md) the rounds, steps and optimisers take: {listed(RECIPES)}. "
        "`auto` is the first for a long run of our own strategies.",
    )


class Schedule(core.Schedule):
    """[Schedules](parts.md#optimisers-and-schedules)"""


class Attacks(core.Attacks):
    """[Attacks](parts.md#attacks)"""

    collapse_guard: bool = setting(
        AUTO,
        "If robustness collapses, go back to the last good validation and give the attack more "
        "steps. `auto` does so under the recipe's one-step attack.",
    )
    head: Annotated[str, BeforeValidator(one_of(HEADS))] = setting(
        "grid",
        "Whether a head averages a feature map down to a small `grid`, or to one `global` cell.",
    )


class Evaluation(BaseModel):
    """[Evaluation](evaluation.md)"""

    evaluate_every: Count = setting(
        AUTO,
        "How many rounds lie between validations. With 0, only the last round is validated. "
        "`auto` is 10, or an eighth of the run if that is more.",
        ge=0,
    )
    evaluate_samples: Count = setting(500, "The most examples in a validation. 0 takes all.", ge=0)
    evaluate_beside: bool = setting(False, "Let the server validate while the next round trains.")
    test_samples: Count = setting(0, "The most examples in the final test. 0 takes all.", ge=0)
    keep: Annotated[str, BeforeValidator(one_of(KEEPS))] = setting(
        "last",
        "[Which model](evaluation.md#which-model-is-kept) is tested and saved: that of the `last` "
        "round, that of the `best` validation, or an `average` of the later rounds.",
    )


class Energy(BaseModel):
    """[Energy](energy.md)"""

    fleet_file: Annotated[str, BeforeValidator(values.shipped_or_path(FLEETS))] = setting(
        "",
        f"The devices whose time and energy are modelled: a TOML file, or one of {listed(FLEETS)}.",
    )
    allocation: Annotated[str, BeforeValidator(one_of(ALLOCATIONS))] = setting(
        "none",
        f"How each device's frequency, transmit power and steps are chosen: {listed(ALLOCATIONS)}.",
    )
    time_weight: Number = setting(
        10, "How many joules a second is worth to the `allocation`.", ge=0.001, le=1e6
    )
    energy_cap: Number = setting(
        0,
        "The most joules that the `allocation` lets a device spend in a round. 0 sets no cap.",
        ge=0,
    )
    energy_price: Number = setting(0.29, "The cost of a kWh, by default in euros.", ge=0, le=1e9)
    carbon_intensity: Number = setting(252, "How many grams of CO2e a kWh causes.", ge=0, le=1e9)


class Privacy(BaseModel):
    """[Privacy](privacy.md)"""

    dp_noise_multiplier: Number = setting(
        0,
        "The noise of differential privacy, in clipping norms. Any value above 0 turns it on.",
        ge=0,
        le=1e6,
    )
    dp_epsilon: Number = setting(
        0,
        "The privacy budget. The run stops before a round would exceed it. Without "
        "`dp-noise-multiplier`, it also chooses the noise.",
        ge=0,
        le=1e6,
    )
    dp_delta: Number = setting(
        0,
        "The delta of differential privacy. 0 takes 0.00001, or `num-clients` to the power -1.1 "
        "if that is less.",
        ge=0,
        lt=1,
    )
    dp_clipping_norm: Number = setting(
        0.3,
        "The greatest L2 length of a client's whole update under differential privacy.",
        ge=1e-6,
        le=1e6,
    )
    dp_clipping_quantile: Number = setting(
        0,
        "Adapt the clipping norm until this share of the updates lies within it. With 0, the "
        "norm is fixed.",
        ge=0,
        lt=1,
    )
    secure_aggregation: bool = setting(
        False, "Mask the updates, so that the server sees only sums of three or more."
    )
    encryption: Annotated[str, BeforeValidator(one_of(ENCRYPTIONS))] = setting(
        "none", "With `ckks`, the server adds encrypted updates, and a key holder opens their sums."
    )
    secure_range: Number = setting(
        64,
        "Under masking or encryption, the limit on a value's change times its client's examples in "
        "thousands. A larger range rounds more coarsely.",
        ge=1,
        le=1e6,
    )
    withdrawn: Annotated[str, BeforeValidator(values.client_numbers)] = setting(
        "", "The clients that take no part, such as `3, 17`."
    )
    keep_every: Count = setting(
        0,
        "How many rounds lie between the checkpoints that are kept for `fade withdraw` and "
        "`--round`. 0 keeps none.",
        ge=0,
    )


class Speed(core.Speed):
    """[Speed](running.md#fast-paths)"""

    skip_tactics: bool = setting(
        True,
        "Let simulated clients skip the slow steps by which a device keeps to its budget, where "
        "those change no result.",
    )
    compile: Switch = setting(
        AUTO,
        "Compile the attack inside a CUDA graph. `auto` does so if the run is long enough to "
        "repay it.",
    )
    clients_at_once: Count = setting(
        0,
        "How many clients a simulated node trains at once. 0 takes one for each core, or up to "
        "8 on a GPU.",
        ge=0,
        le=256,
    )


class Devices(BaseModel):
    """[Slow and failing clients](deployment.md#when-things-go-wrong)"""

    client_timeout: Number = setting(
        1800,
        "How many seconds a client may take before the round goes on without it.",
        gt=0,
        le=86_400,
    )
    round_deadline: Number = setting(
        300, "How many seconds a round of devices lasts at most, once it has `min-replies`.", gt=0
    )
    min_replies: Count = setting(
        0,
        "How many updates a round needs in order to count. With 0, a round of devices waits "
        "past its deadline for half of the cohort, and counts if it has one update.",
        ge=0,
    )
    max_samples: Count = setting(
        0,
        "The most examples that one device counts for in the mean. With 0, the limit is 2 to 10 "
        "times the median count of the round's devices.",
        ge=0,
    )
    update_bound: Number = setting(
        20,
        "A device's update that changes a layer by over this many times the usual length "
        "[is shortened](deployment.md#when-things-go-wrong). With 0, none is.",
        ge=0,
    )


class Traffic(BaseModel):
    """[Compression](deployment.md#compression)"""

    compression: Annotated[str, BeforeValidator(one_of(COMPRESSIONS))] = setting(
        "none", f"How weights and their changes travel in training: {listed(COMPRESSIONS)}."
    )


class Output(BaseModel):
    """[Output](run-folder.md)"""

    report: bool = setting(True, "Write `report.html` when the run ends.")
    loggers: Annotated[str, BeforeValidator(logger_names)] = setting(
        "",
        f"[Where each round and the final test are sent](running.md#loggers): any of "
        f"{listed(LOGGERS)} and `package.module:Class`.",
    )
    tensorboard: bool = setting(False, "Add `tensorboard` to the `loggers`.")
    output_dir: PathText = setting(
        "", "The run folder. If it is empty, a new one is made under `runs/`."
    )
    resume: bool = setting(False, "Carry on the run in `output-dir`.")
