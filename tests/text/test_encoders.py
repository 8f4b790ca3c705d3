"""The layers, against transformers' own forward, and the attacks on them."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from helpers import CPU, tiny
from texts import of_text, rows

from fade_flower import FadeError
from fade_flower.app.run_model.experiment import RunExperiment
from fade_flower.core.data.batches import Batch
from fade_flower.core.evaluation.accuracy import attack_of
from fade_flower.core.evaluation.batches import Batches, SeededAttack
from fade_flower.core.models.architecture import Span, assemble
from fade_flower.core.training.memory_plan import PLAIN
from fade_flower.core.training.update import Update
from fade_flower.methods.text import layers
from fade_flower.methods.text.inputs import as_inputs, shifts_in, tokens_in
from fade_flower.methods.text.samples import Texts

pytestmark = pytest.mark.slow
TEXTS = ["", "漢字 🙂", "card " * 30, *(text for text, _ in rows(17))]


def built(kind="bert", **changes):
    experiment = RunExperiment(tiny(of_text(kind) | changes))
    tensors = experiment.start_tensors()
    texts = Texts.of(TEXTS, np.arange(len(TEXTS)) % 3, 12).for_model(tensors)
    return experiment, tensors, texts


@pytest.mark.parametrize("kind", ["bert", "distilbert", "roberta"])
def test_padded_batches_give_what_transformers_gives_each_text_alone(kind, monkeypatch):
    monkeypatch.setattr(layers, "SHARD_BYTES", 1024)
    experiment, tensors, texts = built(kind)
    *body, _ = experiment.architecture.layers
    features = assemble(body, tensors).eval()(texts.inputs(CPU))
    logits = assemble(experiment.architecture.layers, tensors).eval()(texts.inputs(CPU))
    encoder = transformers.AutoModel.from_pretrained("encoder")
    classifier = experiment.architecture.backbone.original(
        {name: t for name, t in tensors.items() if not name.startswith("head@")}
    )
    tokenize = transformers.AutoTokenizer.from_pretrained("encoder")
    for text, own, answer in zip(TEXTS, features, logits, strict=True):
        tokens = tokenize(text, truncation=True, max_length=12, return_tensors="pt")["input_ids"]
        [expected] = encoder(tokens).last_hidden_state
        torch.testing.assert_close(own, F.pad(expected, (0, 0, 0, 12 - len(expected))))
        torch.testing.assert_close(answer, classifier(tokens).logits[0])


def test_berts_pooler_starts_by_passing_the_first_token_on():
    experiment, tensors, _ = built()
    pooler = assemble(experiment.architecture.layers, tensors).classifier.pooler
    features = torch.randn(2, 3, 16)
    torch.testing.assert_close(pooler(features), features[:, 0].tanh())


def test_a_head_averages_over_tokens_and_not_over_padding():
    features = torch.tensor([[[1.0, 2], [3, 6], [0, 0]]])
    assert layers.MeanOfTokens()(features).tolist() == [[2, 4]]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_tokens_number_survives_a_random_start_and_rounding(dtype):
    tokens = torch.tensor([[0, 250_001, 16**5 - 2, -1]] * 2 + [[7, 7, 7, 7]])
    for shift in (-5.5, 5.5):
        assert tokens_in((as_inputs(tokens, 2) + shift).to(dtype)).equal(tokens)


@pytest.mark.parametrize("threat", ["l2", "linf"])
def test_the_attack_leaves_padding_alone_and_no_batch_changes_it(threat):
    experiment, tensors, texts = built(threat=threat, epsilon=0.05)
    model = assemble(experiment.architecture.layers, tensors).eval()
    spec, clean = attack_of(experiment.settings, 2), texts.inputs(CPU)
    together = SeededAttack(spec, 0)(model, clean, labels := torch.tensor(texts.labels))
    assert tokens_in(together).equal(tokens_in(clean))
    assert not together[tokens_in(clean) < 0].any()
    sizes = shifts_in(together).flatten(1).norm(2 if threat == "l2" else torch.inf, dim=1)
    assert 0.04 < sizes.min() <= sizes.max() < 0.05001
    assert F.cross_entropy(model(together), labels) > F.cross_entropy(model(clean), labels)
    attack = SeededAttack(spec, 0)
    for own, batch in zip(together, Batches(texts, 1, CPU), strict=True):
        [alone] = attack(model, *batch)
        torch.testing.assert_close(own[: len(alone)], alone, atol=1e-4, rtol=0)


def test_freelb_takes_the_mean_gradient_over_the_attacks_path():
    changes = {"optimizer": "sgd", "learning-rate": 0.5, "weight-decay": 0, "attack-steps": 2}
    changes |= {"model-options": "hidden_dropout_prob = 0.0, attention_probs_dropout_prob = 0.0"}
    experiment, tensors, texts = built(**changes, **{"epsilon-ramp": 0, "learning-rate-warmup": 0})
    recipe = experiment.recipe(experiment.settings, 1, Span(0, 4))
    model, other = (
        assemble(experiment.architecture.layers, {n: t.clone() for n, t in tensors.items()})
        for _ in range(2)
    )
    path, labels = [], torch.tensor(texts.labels)
    model[0].register_forward_pre_hook(lambda _, inputs: path.append(inputs[0].detach().clone()))
    Update(model, recipe, PLAIN).run([Batch(texts.inputs(CPU), labels, 0)])
    losses = torch.stack([F.cross_entropy(other(point), labels) for point in path])
    assert len(losses) == 3
    assert losses[0] < losses[1]
    losses.mean().backward()
    for found, start in zip(model.parameters(), other.parameters(), strict=True):
        torch.testing.assert_close(found, start if start.grad is None else start - 0.5 * start.grad)


def test_the_table_trains_only_if_asked():
    for trainable, trains in (("all", False), ("lora", False), ("from=embeddings", True)):
        first = RunExperiment(tiny(of_text() | {"trainable": trainable})).architecture.layers[0]
        assert ("embeddings.words.0" in first.trainable) == trains


def test_a_length_beyond_the_models_positions_is_refused():
    with pytest.raises(FadeError, match="takes at most 38 tokens"):
        RunExperiment(tiny(of_text("roberta") | {"text-length": 39}))
