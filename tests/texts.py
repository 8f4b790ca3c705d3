"""A tiny encoder with a tokenizer, and a table that it can learn."""

import csv
import random
import string
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

TOPICS = {
    "card": ["card", "plastic", "arrive", "lost"],
    "cash": ["cash", "money", "machine", "note"],
    "rate": ["rate", "euro", "change", "fee"],
}
FILLERS = ["my", "the", "is", "why", "not", "please"]
WORDS = [*FILLERS, *(word for words in TOPICS.values() for word in words)]
LETTERS = [prefix + letter for prefix in ("", "##") for letter in string.ascii_lowercase]
VOCABULARY = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", *WORDS, *LETTERS]
BERT = {
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 32,
}
SIZES = {
    "bert": BERT,
    "roberta": BERT,
    "distilbert": {"dim": 16, "n_layers": 2, "n_heads": 2, "hidden_dim": 32},
}


def save_encoder(kind="bert", folder="encoder"):
    """Without a classifier, as the hub has them. Returns the setting `model`."""
    vocabulary = {word: at for at, word in enumerate(VOCABULARY)}
    own = Tokenizer(models.WordPiece(vocabulary, unk_token="[UNK]"))
    own.normalizer, own.pre_tokenizer = normalizers.Lowercase(), pre_tokenizers.Whitespace()
    own.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    special = {f"{name}_token": f"[{name.upper()}]" for name in ("unk", "pad", "cls", "sep")}
    transformers.PreTrainedTokenizerFast(tokenizer_object=own, **special).save_pretrained(folder)
    shared = {"vocab_size": len(VOCABULARY), "max_position_embeddings": 40, "pad_token_id": 1}
    config = transformers.AutoConfig.for_model(kind, initializer_range=0.2, **shared, **SIZES[kind])
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        transformers.AutoModel.from_config(config).save_pretrained(folder)
    return f"hf:{Path(folder).resolve()}"


def rows(count=90, seed=0):
    draws, topics = random.Random(seed), list(TOPICS)
    for at in range(count):
        topic = topics[at % len(topics)]
        words = draws.choices(TOPICS[topic], k=2) + draws.choices(FILLERS, k=draws.randrange(6))
        yield " ".join(draws.sample(words, len(words))), topic


def write_table(path, lines, header=("text", "label")):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with Path(path).open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([header, *lines])
    return str(Path(path).resolve())


def of_text(kind="bert"):
    """The settings of a quick run."""
    return {
        "model": save_encoder(kind),
        "dataset": "table",
        "data-dir": write_table("texts/train.csv", rows()),
        "split": "iid",
        "num-clients": 3,
        "clients-per-round": 3,
        "budgets": "2-modules",
        "strategy": "fade-exact",
        "text-length": 12,
        "local-steps": 1,
        "attack-steps": 1,
        "edit-samples": 2,
        "edit-queries": 8,
    }
