"""The combinations of settings that make no sense, each with its remedy."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from fade_flower.core.options.clashes import training_clashes
from fade_flower.core.options.client import LEAST_FOR_A_MEDIAN
from fade_flower.core.options.values import AUTO
from fade_flower.errors import FadeError
from fade_flower.federation.settings.tasks import idle_settings

if TYPE_CHECKING:
    from fade_flower.federation.settings.schema import Settings

ROBUST_AGGREGATIONS = ("median", "trimmed-mean")
# A hidden sum has at least this many updates. A device's owner may ask for more.
LEAST_GROUP, MOST_LEAST_GROUP = 3, 16


def clashes(settings: "Settings") -> Iterator[str]:
    """Yield the clashes that hold for any strategy. A strategy's own are in its `prepare`."""
    yield from _count_clashes(settings)
    yield from idle_settings(settings)
    yield from settings.task.clashes(settings)
    yield from _source_clashes(settings)
    sharing = settings.norm_sharing
    if settings.is_personal and settings.norm != "batch":
        yield (
            f"norm: {settings.strategy} with norm-sharing = {sharing!r} is about BatchNorm, and "
            f"{settings.norm!r} leaves none. Set norm to 'batch', or choose another strategy"
        )
    is_robust = settings.aggregation in ROBUST_AGGREGATIONS
    if is_robust and settings.clients_per_round < LEAST_FOR_A_MEDIAN:
        yield (
            f"aggregation: {settings.aggregation!r} needs 3 or more clients-per-round, "
            "since of two it is the mean"
        )
    yield from training_clashes(settings)
    yield from _model_clashes(settings)
    yield from _data_clashes(settings)
    yield from _update_clashes(settings)
    yield from _attack_clashes(settings)
    yield from _keep_clashes(settings)
    yield from _energy_clashes(settings)
    yield from _bound_clashes(settings)
    yield from _private_clashes(settings) if settings.is_private else _idle_privacy(settings)
    if settings.hidden_by:
        yield from _secure_clashes(settings)
    if settings.withdrawn:
        yield from _withdrawal_clashes(settings)


def _count_clashes(settings: "Settings") -> Iterator[str]:
    if settings.clients_per_round > settings.num_clients:
        yield (
            f"clients-per-round: {settings.clients_per_round} is more than num-clients. "
            f"Choose {settings.num_clients} or fewer"
        )
    if settings.min_replies > settings.clients_per_round:
        yield (
            f"min-replies: {settings.min_replies} is more than clients-per-round. "
            f"Choose {settings.clients_per_round} or fewer"
        )


def _source_clashes(settings: "Settings") -> Iterator[str]:
    """Yield the clashes about where the images and the first weights come from."""
    if not settings.has_own_images:
        size, channels = settings.image_size, settings.channels
        if settings.split == "by-folder" or size or channels:
            key = "image-size" if size else "channels" if channels else "split"
            yield f"{key}: this choice needs dataset = 'folder'"
        if settings.data_dir and settings.dataset == "fashion-mnist-sample":
            yield (
                "data-dir: the shipped sample would not use it. Set dataset to 'folder' for "
                "your own images, or to the name of the dataset that lies there"
            )
    if settings.fresh_layers and not settings.start_weights:
        yield "fresh-layers: it has no meaning without start-weights"


def _model_clashes(settings: "Settings") -> Iterator[str]:
    if settings.has_library_model and settings.norm != "batch":
        yield f"norm: {settings.model} comes with its own norms. Leave it out"
    if settings.pretrained and not settings.has_library_model:
        yield "pretrained: it needs a timm:, torchvision: or hf: model. Others take start-weights"
    if settings.model_options and ":" not in settings.model:
        yield f"model-options: {settings.model} takes none"
    usual = type(settings).model_fields["lora_rank"].default
    if settings.trainable != "lora" and settings.lora_rank != usual:
        yield "lora-rank: it has no meaning without trainable = 'lora'"


def _data_clashes(settings: "Settings") -> Iterator[str]:
    if settings.loads_dataset and settings.data_dir:
        yield f"data-dir: {settings.dataset} would not use it. Give a path in dataset-options"
    if settings.loads_dataset and settings.split == "by-folder":
        yield f"split: {settings.dataset} has no folders. Choose 'by-column'"
    if settings.dataset_options and not settings.loads_dataset:
        yield f"dataset-options: {settings.dataset} takes none"
    if settings.split == "by-column" and settings.dataset != "table" and not settings.loads_dataset:
        yield "split: this choice needs dataset = 'table'"
    # Beside a server's folder, devices may hold tables.
    for key in ("file-column", "label-column", "client-column") * (not settings.has_own_images):
        if settings.written()[key]:
            yield f"{key}: it needs dataset = 'table'"
    if settings.split_options and not settings.has_partitioner:
        yield f"split-options: only a partitioner takes them, and {settings.split!r} is none"


def _update_clashes(settings: "Settings") -> Iterator[str]:
    if settings.round_traffic and not settings.chooses_loss:
        yield "round-traffic: only fade-auto can keep to it. For less traffic, set compression"
    if settings.round_time and not settings.chooses_loss:
        yield "round-time: only fade-auto can keep to it. For a time-out, set round-deadline"
    elif settings.round_time and not settings.fleet_file:
        yield "round-time: it needs a fleet-file, which says how fast each device is"
    elif settings.round_time and (settings.local_epochs or settings.allocation != "none"):
        yield "round-time: it plans for local-steps, so leave out local-epochs and allocation"
    if settings.optimizer not in (AUTO, "sgd") and settings.aggregation == "fednova":
        yield (
            "aggregation: fednova corrects for how far SGD's steps go, which others' do not "
            "follow. Set aggregation to 'mean', or optimizer to 'sgd'"
        )


def _attack_clashes(settings: "Settings") -> Iterator[str]:
    if not settings.collapse_guard:
        return
    if not (settings.traits.is_classifier and settings.training_radius):
        yield "collapse-guard: nothing is attacked in this run's training. Leave it out"
    if not settings.evaluate_every:
        yield (
            "evaluate-every: collapse-guard watches the validations, so it cannot be 0. "
            "To go without both, set collapse-guard = false"
        )
    needs = {
        "evaluate-beside": (False, "the next round would begin before the guard has decided"),
        "round-time": (0, "the steps that it adds would break that limit"),
    }
    yield from _unmet(needs, settings, "collapse-guard")


def _keep_clashes(settings: "Settings") -> Iterator[str]:
    if settings.keep == "last":
        return
    if settings.is_personal or not settings.traits.is_classifier:
        yield f"keep: {settings.strategy} has no single classifier to keep here. Leave it out"
    elif settings.keep == "average":
        needs = {"norm-sharing": ("mean", "the average would have no BatchNorm of its own")}
        yield from _unmet(needs, settings, "keep = 'average'")
    elif not settings.evaluate_every:
        yield "evaluate-every: keep = 'best' goes by the validations, so it cannot be 0"
    elif settings.evaluate_beside:
        yield "evaluate-beside: keep = 'best' needs a round's validation before it goes on"


def _energy_clashes(settings: "Settings") -> Iterator[str]:
    if settings.evaluate_beside and (settings.data_is_on_devices or settings.is_personal):
        yield "evaluate-beside: in this run the clients validate, and cannot while they train"
    if settings.allocation == "none":
        if settings.energy_cap:
            yield "energy-cap: only an allocation can keep to it. Set allocation to 'per-device'"
    elif not settings.fleet_file:
        yield "allocation: it needs a fleet-file, which says what each device can do"
    elif settings.local_epochs or settings.local_steps.least < settings.local_steps.most:
        yield "allocation: it chooses the steps. Give local-steps one number, and no local-epochs"


def _bound_clashes(settings: "Settings") -> Iterator[str]:
    if settings.update_bound in (0, type(settings).model_fields["update_bound"].default):
        return
    if settings.update_bound < 1:
        yield "update-bound: it is a multiple of the usual length. Choose 1 or more, or 0 for none"
    if settings.is_private:
        yield "update-bound: in a private run, dp-clipping-norm is the bound. Leave it out"
    elif settings.hidden_by:
        yield f"update-bound: {settings.hidden_by} hides the single updates. Leave it out"


def _idle_privacy(settings: "Settings") -> Iterator[str]:
    for name in ("dp_delta", "dp_clipping_norm", "dp_clipping_quantile"):
        if getattr(settings, name) != (field := type(settings).model_fields[name]).default:
            yield f"{field.alias}: alone it gives no privacy. Set dp-noise-multiplier or dp-epsilon"


def _private_clashes(settings: "Settings") -> Iterator[str]:
    needs = {
        "aggregation": ("mean", "only a plain sum has a bounded sensitivity"),
        "norm-sharing": ("mean", "BatchNorm's statistics would go round the noise"),
        "compression": ("none", "rounding could lengthen a clipped update"),
        "growing-cohort": (False, "the sampling rate would change"),
        "min-replies": (0, "one client's absence would decide whether the others count"),
    }
    yield from _unmet(needs, settings, "differential privacy")
    if settings.allocation == "shared":
        yield "allocation: with 'shared', one client changes the others' steps. Choose 'per-device'"
    if settings.data_is_on_devices or settings.reads_clients:
        yield (
            f"{'split' if settings.data_place else 'data-dir'}: scores on the clients' own images "
            "would go round the noise of differential privacy. Give the server public images to "
            "test on, in data-dir, and a split other than 'by-folder' or a client column's"
        )
    if settings.dp_delta * settings.num_clients >= 1:
        yield "dp-delta: it must be well below 1 / num-clients, or it lets a client be exposed"


def _secure_clashes(settings: "Settings") -> Iterator[str]:
    if settings.secure_aggregation and settings.is_encrypted:
        yield "encryption: it takes the place of secure-aggregation. Choose one of the two"
    who = settings.hidden_by
    if settings.clients_per_round < LEAST_GROUP:
        yield f"clients-per-round: {who} needs {LEAST_GROUP} or more"
    if settings.aggregation not in ("mean", "fednova"):
        yield f"aggregation: {who} hides the single updates. Choose 'mean' or 'fednova'"
    needs = {
        "norm-sharing": ("mean", "each client's BatchNorm would be sent in the clear"),
        "compression": ("none", "the masks, which have 32 bits, would not fit"),
        "min-replies": (0, "a round that is tried again could give an update away"),
        "max-samples": (0, "the server would have to weigh a hidden update anew"),
    }
    yield from _unmet(needs, settings, who)


def _unmet(
    needs: Mapping[str, tuple[object, str]], settings: "Settings", who: str
) -> Iterator[str]:
    for key, (value, otherwise) in needs.items():
        if settings.written()[key] != value:
            yield f"{key}: {who} needs {str(value).lower()}, or else {otherwise}"


def _withdrawal_clashes(settings: "Settings") -> Iterator[str]:
    gone = settings.withdrawn_clients
    if max(gone) >= settings.num_clients and not settings.data_is_on_devices:
        yield f"withdrawn: there is no client {max(gone)}. They count from 0 to num-clients - 1"
    if len(gone) >= settings.num_clients:
        yield "withdrawn: no client would be left"


def check_nodes(settings: "Settings", nodes: int) -> None:
    """Refuse a simulation with too few nodes for sums that are hidden."""
    if settings.hidden_by and nodes < (needed := settings.clients_per_round):
        raise FadeError(
            f"{settings.hidden_by} needs one client a node: {needed} nodes, not {nodes}. "
            f"Give `fade run` --nodes {needed}, "
            f"or `flwr run` --federation-config num-supernodes={needed}."
        )
