"""The ways to train. A plan and a job each name theirs, and `fade-auto` chooses among them."""

from fade_flower.core.training.ways.in_turn import InTurn
from fade_flower.core.training.ways.way import Way, Whole, WithHead

WHOLE_MODEL = Whole("whole", "the whole model", subject="The whole model")
EXACT = Way("fade-exact", "one module, by the whole model's loss")
HEADS = WithHead("fade-plus", "one module against a head, which spares it the rest")
EXACT_IN_TURN = InTurn(
    "in-turn",
    "all the modules, one at a time, by the whole model's loss",
    subject="Training its modules in turn",
    each=EXACT,
)
HEADS_IN_TURN = InTurn("fedepth", "all the modules, one at a time, each against a head", each=HEADS)

WAYS = {way.name: way for way in (WHOLE_MODEL, EXACT_IN_TURN, HEADS_IN_TURN, EXACT, HEADS)}
"""From the most accurate down."""
