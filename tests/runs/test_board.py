import pytest
from helpers import metrics, train
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator


def test_tensorboard_has_each_round_once_across_a_resume():
    train("a", {"tensorboard": True})
    run = train("a", {"resume": True, "num-server-rounds": 3}, base={})
    board, lines = EventAccumulator(str(run / "tensorboard")).Reload(), metrics(run)
    losses = {event.step: event.value for event in board.Scalars("loss")}
    assert losses == pytest.approx({line["round"]: line["loss"] for line in lines})
    assert [event.step for event in board.Scalars("validation/robust_accuracy")] == [2, 3]
