"""Whole runs on text, and what is done with them."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from helpers import TINY, as_pairs, checkpoint, metrics, summary, train
from texts import of_text, rows, write_table

import fade_flower
from fade_flower.core.hardware import threads_limited_to

pytestmark = pytest.mark.slow


def test_it_learns_and_predicts_and_exports(fade, log):
    given = of_text() | {"num-server-rounds": 12, "local-steps": 3, "learning-rate": 0.02}
    given |= {"batch-size": 32, "train-epsilon": 0.05}
    given |= {"trainable": "lora", "test-samples": 0, "edit-samples": 9, "report": True}
    write_table("texts/train.csv", [*rows(600), ("card " * 20, "card")])
    run = train("run", given | {"budgets": "full"})
    result = summary(run)
    assert result["clean_accuracy"] > 0.7
    assert (edited := result["strong_attack"])["robust_accuracy"] < edited["clean_accuracy"]
    assert "training texts are cut after 12 tokens" in log.text
    for page in ("report.html", "model-card.md"):
        text = (run / page).read_text()
        assert "cascade on the embeddings at radius 0.3" in text.replace("\\", "")
        assert "up to 2 typed edits" in text

    Path("lines.txt").write_text("lost card\n\neuro fee\n")
    found = fade_flower.predict(run, "cash machine please", "lines.txt")
    assert [each.label for each in found] == ["cash", "card", "rate"]
    Path("new.csv").write_text("id,Message\n1,lost card\n")
    assert [each.input for each in fade_flower.predict(run, "new.csv")] == ["lost card"]
    with pytest.raises(fade_flower.FadeError, match="texts is a folder"):
        fade_flower.predict(run, "texts")
    assert metrics(run)[0]["layer_clients"][0] == 0  # The embeddings are frozen.
    card = (run / "model-card.md").read_text()
    assert "adapters, of rank 8" in card
    assert fade("export", run, "exported/")[0] == 0
    pipeline = transformers.pipeline("text-classification", "exported")
    for each, theirs in zip(found, pipeline([each.input for each in found]), strict=True):
        assert theirs == {"label": each.label, "score": pytest.approx(each.probability, abs=1e-4)}
    tokens = pipeline.tokenizer("lost card", return_tensors="pt")
    torch.testing.assert_close(
        fade_flower.load_model(run)(**tokens).logits, pipeline.model(**tokens).logits
    )
    assert "needs its tokenizer" in fade("export", run, "a.onnx")[0]

    again = json.loads(fade("evaluate", run, "--attack", "edits", "--samples", 9, "--json")[1])
    assert again["robust_accuracy"] == edited["robust_accuracy"]
    assert "choose cascade, pgd or edits" in fade("evaluate", run, "--attack", "autoattack")[0]


@pytest.mark.parametrize(
    "changes",
    [
        {"strategy": "fade", "compression": "int8"},
        {"strategy": "fade-auto", "secure-aggregation": True, "budgets": "64MiB"},
        pytest.param({"strategy": "fedprophet"}, marks=pytest.mark.lengthy),
    ],
    ids=lambda changes: changes["strategy"],
)
def test_it_resumes_exactly(changes):
    given = of_text("distilbert") | changes | {"schedule-rounds": 2}
    train("run", given | {"num-server-rounds": 1}, nodes=3)
    resumed = train("run", given | {"resume": True}, nodes=3)
    assert checkpoint(resumed) == checkpoint(train("unbroken", given, nodes=3))


def test_a_private_run_does_not_count_the_clients_cut_texts(log):
    run = train("run", of_text() | {"dp-noise-multiplier": 1, "text-length": 4})
    assert summary(run)["privacy"]["epsilon"] > 0
    assert "are cut" not in log.text


def test_devices_hold_their_own_tables_and_train_as_the_simulation_does(fade, log):
    given = of_text() | {"text-length": 6}
    assert fade("split", *as_pairs(TINY | given), "--out", "own")[0] == 0
    nodes = [
        {"partition-id": n, "data-dir": f"own/client-{n}", "state-dir": f"state-{n}"}
        for n in range(3)
    ]
    with threads_limited_to(1):
        run = train("run", given | {"data-dir": "", "dataset": "folder"}, nodes=nodes)
    assert "Client 2: " in log.text
    assert summary(run)["strong_attack"]["samples"] == 3
    assert checkpoint(run) == checkpoint(train("simulated", given))
    assert metrics(run)[1]["bytes_down"] < metrics(run)[0]["bytes_down"]


@pytest.mark.lengthy
def test_a_comparison_keeps_the_two_attacks_apart(fade):
    given = {key: value for key, value in (TINY | of_text()).items() if key != "strategy"}
    words = "fade", "fade-exact", "--attack", "edits", "--jobs", 1, "--out", "both"
    assert fade("compare", *words, *as_pairs(given))[0] == 0
    table = Path("both/table.md").read_text()
    assert "PGD-20 % | edits %" in table
    assert "PGD-20 on the embeddings at radius 0.3 in L2 and up to 2 typed edits" in table
