"""The ways to train. A plan and a job each name theirs, and `fade-auto` chooses among them.

A new way is listed in `CHOICES`, in `WayName` and in `core/partition/choosing.py`.
"""

from fade_flower.core.training.ways.in_turn import InTurn
from fade_flower.core.training.ways.streamed import Streamed
from fade_flower.core.training.ways.way import EXACT, Whole, WithHead

__all__ = ["CHOICES", "EXACT", "HEADS", "HEADS_IN_TURN", "STREAMED", "WAYS", "WHOLE_MODEL"]

WHOLE_MODEL = Whole("whole", "the whole model", subject="The whole model")
HEADS = WithHead("fade-plus", "one module against a head, which spares it the rest")
STREAMED = Streamed("streamed", "the whole model, streamed from its disk", subject="Streaming it")
HEADS_IN_TURN = InTurn("fedepth", "all the modules, one at a time, each against a head", each=HEADS)

CHOICES = WHOLE_MODEL, STREAMED, EXACT, HEADS
"""`fade-auto` tries these ways, in this order."""
WAYS = {way.name: way for way in (*CHOICES, HEADS_IN_TURN)}
