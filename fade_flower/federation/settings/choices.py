"""The names that each setting with a fixed choice takes."""

from fade_flower.federation.settings import presets

STRATEGIES = tuple(presets.PRESETS)
# The guard raises the attack's steps to no more than this.
GUARD_STEPS = 10
SERVER_OPTIMIZERS, KEEPS = ("sgd", "adam", "relative-adam"), ("last", "best", "average")
RECIPES = ONE_STEP, MULTI_STEP, TEXTBOOK = "one-step", "multi-step", "textbook"
AGGREGATIONS = ("mean", "fednova", "median", "trimmed-mean")
NORM_SHARINGS = ("mean", "local", "measured", "dual", "local-dual")
GREY_DATASETS = ("fashion-mnist-sample", "fashion-mnist", "mnist")
OWN_DATASETS, GIVEN_SPLITS = ("folder", "table"), ("by-folder", "by-column")
DATASETS = (*GREY_DATASETS, "cifar10", "cifar100", *OWN_DATASETS)
SPLITS = ("skew", "iid", "dirichlet", *GIVEN_SPLITS)
DECODERS = ("standard", "pillow")
HOLD_OUTS = ("content", "position")
MODELS = ("cnn7-small", "cnn7", "vgg11", "vgg16", "resnet18", "resnet34", "vit-small")
NORMS, HEADS = ("batch", "group", "none"), ("grid", "global")
FLEETS = ("orin-nano", "orin-nx", "agx-orin", "raspberry-pi-5", "mixed")
LOGGERS = ("tensorboard", "wandb", "mlflow")
ALLOCATIONS = ("none", "shared", "per-device")
COMPRESSIONS, ENCRYPTIONS = ("none", "float16", "int8", "int4"), ("none", "ckks")


def data_name(dataset: str) -> str:
    return f"your {dataset}" if dataset in OWN_DATASETS else dataset
