import pytest
from helpers import tiny

from fade_flower.app.runs.outcome_warnings import weakness_warnings
from fade_flower.core.evaluation.accuracy import Score, standard_attack


@pytest.mark.parametrize(
    ("score", "epsilon", "said"),
    [
        (Score(600, 450, 40), 0.01, ["almost no robustness"]),
        (Score(600, 125, 120), 0.01, ["little better than guessing"]),
        (Score(600, 450, 250), 0.01, []),
        (Score(600, 450, 0), 0, []),
        (Score(4, 3, 0), 0.01, []),
    ],
    ids=["fragile", "collapsed", "robust", "trained-clean", "too-few-to-tell"],
)
def test_a_weak_result_says_what_to_try(score, epsilon, said):
    settings = tiny({"train-epsilon": epsilon})
    found = weakness_warnings(score.report(standard_attack(0.01)), settings, classes=5)
    assert len(found) == len(said)
    assert all(words in text and "Try" in text for words, text in zip(said, found, strict=True))


@pytest.mark.parametrize(
    ("accuracies", "samples", "warns"),
    [([0, 1, 0], 12, True), ([0, 1, 0.25], 12, False), ([0, 1, 0], 3, False), ([1], 12, False)],
)
def test_one_answer_for_all_is_guessing_even_on_a_small_test(accuracies, samples, warns):
    right = round(samples * sum(accuracies) / len(accuracies))
    report = Score(samples, right, right).report(standard_attack(0.01))
    report["by_class"] = [{"clean_accuracy": each} for each in accuracies]
    assert bool(weakness_warnings(report, tiny(), classes=3)) is warns
