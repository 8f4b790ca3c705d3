import pytest
from helpers import tiny

from fade_flower.evaluation.accuracy import Score, standard_attack
from fade_flower.runs.outcome_warnings import weakness_warnings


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
