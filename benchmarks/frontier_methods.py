"""The ways to train in little memory that `frontier.py` compares."""

from dataclasses import dataclass, field

OWN = "frontier_strategies:"
JOINT: dict[str, object] = {"strategy": "fedavg", "budgets": "full"}
EXACT: dict[str, object] = {"strategy": "fade-exact", "budgets": "3-modules"}
TRUE_LOSS: dict[str, object] = {"attack-on": "pixels", "module-loss": "model"}
RESNET, VIT = "timm:resnet50.a1_in1k", "hf:google/vit-base-patch16-224"
NORM_BATCH = 8
BLOCKS: dict[str, object] = {"budgets": "8-modules"}
LARGE_BLOCKS: dict[str, dict[str, object]] = {
    RESNET: {"budgets": "16-modules"},
    VIT: {"budgets": "13-modules"},
}


@dataclass(frozen=True)
class Method:
    label: str
    settings: dict[str, object]
    rates: tuple[float, ...] = (0.05,)
    """Each is tried with seed 0, and the best on the validation images is tested.

    The full size tries shares of the first.
    """
    seeds: int = 3
    large: dict[str, dict[str, object]] = field(default_factory=lambda: {RESNET: {}, VIT: {}})
    """The models whose costs are measured, with what differs for each."""
    norm_batch: int = NORM_BATCH
    """ResNet-50's micro-batch. ViT's is one image, since it has no BatchNorm."""
    in_turn: bool = False


def in_pieces(size: int) -> dict[str, object]:
    own = {"strategy": f"{OWN}InPieces", "strategy-options": f"micro_batch = {size}"}
    return JOINT | own | {"attack-on": "pixels"}


METHODS = {
    "joint": Method("joint training", JOINT, (0.08, 0.05, 0.12), large={}),
    "pieces8": Method("whole model, in pieces of 8", in_pieces(8), (0.08, 0.05)),
    "pieces2": Method(
        "whole model, in pieces of 2",
        in_pieces(2),
        (0.05, 0.02),
        seeds=1,
        large={RESNET: {}},
        norm_batch=2,
    ),
    "turns": Method(
        "3 modules in turn",
        EXACT | {"strategy": f"{OWN}InTurn"} | TRUE_LOSS,
        (0.05, 0.08),
        in_turn=True,
    ),
    "exact": Method("fade-exact, 3 modules", EXACT, (0.05, 0.08)),
    "exact9": Method("fade-exact, a block a module", EXACT | BLOCKS, large=LARGE_BLOCKS),
    "lora": Method("LoRA", JOINT | {"trainable": "lora"}, (0.08, 0.03), seeds=1),
    "last": Method(
        "the last quarter of the blocks",
        JOINT | {"trainable": "from=layer4"},
        (0.12, 0.05),
        seeds=1,
        large={RESNET: {"trainable": "from=layer3.5"}, VIT: {"trainable": "from=vit.layers.9"}},
    ),
    "plus": Method("fade-plus, 3 modules", EXACT | {"strategy": "fade-plus"}, (0.05, 0.03)),
    "fade": Method("FADE, 3 modules", EXACT | {"strategy": "fade"}, (0.05, 0.03)),
    "fedepth": Method(
        "FeDepth, 3 modules", EXACT | {"strategy": "fedepth"}, (0.08, 0.05), in_turn=True
    ),
    "fedepth9": Method(
        "FeDepth, a block a module",
        EXACT | BLOCKS | {"strategy": "fedepth"},
        (0.08,),
        large=LARGE_BLOCKS,
        in_turn=True,
    ),
    "hetero": Method(
        "HeteroFL", EXACT | {"strategy": "heterofl"}, (0.08, 0.05, 0.12), large={RESNET: {}}
    ),
    # These explain the others, and are not drawn.
    "joint2": Method(
        "joint training, 2 clients a round", JOINT | {"clients-per-round": 2}, large={}
    ),
    "mixed": Method(
        "whole, fade-exact and fade-plus, mixed",
        {"strategy": f"{OWN}Mixed", "attack-on": "pixels", "module-loss": "best"}
        | {"budgets": "cuts=layer3.1+layer4.0"},
        large={},
    ),
}
