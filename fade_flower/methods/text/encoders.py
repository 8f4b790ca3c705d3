"""BERT and its relatives from transformers, as a chain of layers with the model's tokenizer."""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from fade_flower.core.data.samples import DataSpec
from fade_flower.core.models.architecture import Architecture
from fade_flower.core.models.backbones import Backbone, Choices
from fade_flower.core.models.blocks import chain
from fade_flower.core.models.blueprint import Blueprint
from fade_flower.core.models.libraries import Description, Transformers, quiet
from fade_flower.core.models.libraries.base import failing_as
from fade_flower.core.models.lora import merged
from fade_flower.core.models.pretrained import Origin, load_into
from fade_flower.core.models.skeletons import skeleton_of
from fade_flower.core.options import values
from fade_flower.core.seeds import seeded_torch
from fade_flower.errors import FadeError
from fade_flower.methods.text import tokenizing
from fade_flower.methods.text.inputs import DIGITS
from fade_flower.methods.text.layers import Block, Embeddings, FirstToken, MeanOfTokens
from fade_flower.methods.text.samples import TOKENIZER

TOKENIZER_FILES = (
    *("tokenizer*", *tokenizing.SPECIAL_FILES),
    *("vocab.*", "merges.txt", "*.model", "bpe.codes"),
)
WITH_EMBEDDINGS = "from=embeddings"


class Family(NamedTuple):
    blocks: str
    """This is the blocks' path within the encoder."""
    top: Callable[[Any], nn.Module]
    """It leads from the last block's outputs to the logits, as the model's own forward does."""
    unused_positions: int = 0


def _bert_top(model: Any) -> nn.Module:
    return chain(pooler=model.bert.pooler, dropout=model.dropout, linear=model.classifier)


def _distilbert_top(model: Any) -> nn.Module:
    hidden = {"first": FirstToken(), "hidden": model.pre_classifier, "relu": nn.ReLU()}
    return chain(**hidden, dropout=model.dropout, linear=model.classifier)


ROBERTA = Family("encoder.layer", lambda model: model.classifier, unused_positions=2)
FAMILIES = {
    "bert": Family("encoder.layer", _bert_top),
    "distilbert": Family("transformer.layer", _distilbert_top),
    "roberta": ROBERTA,
    "xlm-roberta": ROBERTA,
}


class TextModels(Transformers):
    def _class_of(self, config: Any) -> Any:
        from transformers import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING as CLASSIFIERS

        if config.model_type not in FAMILIES or getattr(config, "is_decoder", False):
            raise FadeError(
                f"model: {self.name} is a {config.model_type}. For text, choose an encoder of one "
                f"of these types: {', '.join(FAMILIES)}. MiniLM is a bert."
            )
        return CLASSIFIERS[type(config)]

    @cached_property
    def _tokenizer_folder(self) -> Path:
        return self._folder("config.json", *TOKENIZER_FILES)

    @cached_property
    def tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        with failing_as(f"cannot read the tokenizer of {self.name}"), quiet("transformers"):
            tokenizer = AutoTokenizer.from_pretrained(
                self._tokenizer_folder, trust_remote_code=False
            )
        if len(tokenizer) <= len(tokenizer.all_special_ids):  # It makes one up from nothing.
            raise FadeError(f"model: {self.name} has no tokenizer. Save that into its folder too.")
        return tokenizer

    @cached_property
    def written_tokenizer(self) -> Tensor:
        content = bytearray(tokenizing.written(self.tokenizer, self._tokenizer_folder))
        return torch.frombuffer(content, dtype=torch.uint8)

    def describe(self, spec: DataSpec) -> Description:
        own = self._parsed(config := self._own_config())
        self._class_of(own)
        most = own.max_position_embeddings - FAMILIES[own.model_type].unused_positions
        if spec.shape[0] > most:
            raise FadeError(f"text-length: {self.name} takes at most {most} tokens.")
        if len(self.tokenizer) > own.vocab_size:
            raise FadeError(f"model: the tokenizer of {self.name} has more tokens than the model.")
        tokenizer: dict[str, Any] = {
            "bytes": len(self.written_tokenizer),
            "special": {k: str(v) for k, v in self.tokenizer.special_tokens_map.items()},
        }
        if not hasattr(self.tokenizer, "backend_tokenizer"):
            tokenizer["is_in_python"] = True
        model = self._with_classes(config, spec) | {"problem_type": None}
        return Description({"model": model, "tokenizer": tokenizer, "width": own.hidden_size})


class Encoder(Backbone):
    own_classes = (Embeddings, Block, FirstToken)
    library: TextModels
    blueprint: Blueprint

    def __init__(
        self, model: str, spec: DataSpec, norm: str, choices: Choices, written: str
    ) -> None:
        self.choices, self.origin = choices, None
        given = Blueprint.read(written) if written else None
        if not (given and given.tree):
            self.library = TextModels(model.partition(":")[2], values.options(choices.options))
        self.blueprint = given or Blueprint(self.library.describe(spec), (1, spec.shape[0]), (), ())
        self.config: dict[str, Any] = self.blueprint.description.config

    def skeleton(self) -> nn.Sequential:
        if tree := self.blueprint.tree:
            return nn.Sequential(OrderedDict(tree.skeleton(self.own_classes).named_children()))
        return cast(nn.Sequential, skeleton_of(lambda: self._layers(self._whole_model())))

    def build(self) -> nn.Sequential:
        model = self._whole_model()
        if self.choices.pretrained:
            weights = self.library.read_weights(self.config["model"])
            self.origin = Origin.of(weights)
            load_into(model, weights, _fresh_modules(model, weights.tensors), ())
            _restart_pooler(model)
        layers = self._layers(model)
        layers.state_dict()[TOKENIZER].copy_(self.library.written_tokenizer)
        return layers

    def original(self, tensors: Mapping[str, Tensor]) -> nn.Module:
        with seeded_torch(0):
            model = self._whole_model()
        self._layers(model).load_state_dict(merged(tensors))  # They share their memory with it.
        return cast(nn.Module, model.eval())

    def _whole_model(self) -> Any:
        return self.library.created(self.config["model"]).train()

    def _layers(self, model: Any) -> nn.Sequential:
        family, encoder = FAMILIES[model.config.model_type], model.base_model
        tokenizer = torch.empty(self.config["tokenizer"]["bytes"], dtype=torch.uint8)
        embeddings = Embeddings(encoder.embeddings, tokenizer)
        if self.choices.trainable != WITH_EMBEDDINGS:
            embeddings.requires_grad_(False)
        blocks = enumerate(encoder.get_submodule(family.blocks), 1)
        named = {f"block{number}": Block(block) for number, block in blocks}
        return nn.Sequential(
            OrderedDict(embeddings=embeddings, **named, classifier=family.top(model))
        )


def _fresh_modules(model: Any, pretrained: Mapping[str, Tensor]) -> list[str]:
    """Return the last linear layer, and those between the blocks and it that the weights lack."""
    *others, last = (
        path
        for path, module in model.named_modules()
        if isinstance(module, nn.Linear) and ".layer." not in path
    )
    return [last, *(path for path in others if f"{path}.weight" not in pretrained)]


def _restart_pooler(model: Any) -> None:
    """Make the pooler the identity.

    BERT's was trained for another task, and MiniLM's shrinks all sixfold.
    """
    if model.config.model_type == "bert":
        nn.init.eye_(model.bert.pooler.dense.weight)
        nn.init.zeros_(model.bert.pooler.dense.bias)


class TextArchitecture(Architecture):
    backbone_kind, has_plain_inputs = Encoder, False
    backbone: Encoder

    @property
    def input_shape(self) -> tuple[int, ...]:
        return *self.spec.shape, DIGITS + self.backbone.config["width"]

    @property
    def device_libraries(self) -> list[str]:
        is_in_python = self.backbone.config["tokenizer"].get("is_in_python")
        return super().device_libraries or ["transformers" if is_in_python else "tokenizers"]

    @property
    def other_input_shape(self) -> tuple[int, ...]:
        length, width = self.input_shape
        return (length + 1) // 2, width

    def head_for(self, features: tuple[int, ...]) -> nn.Sequential:
        return chain(pool=MeanOfTokens(), linear=nn.Linear(features[-1], len(self.spec.classes)))
