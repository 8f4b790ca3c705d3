"""A simulated round: who straggles, who drops out, and when the server stops waiting."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from fade_flower.core.seeds import rng
from fade_flower.federation.settings import Settings
from fade_flower.methods.energy.model import Effort

# Flower's SuperLink gives up on a node after two missed heartbeats, of 30 s each.
SECONDS_TO_NOTICE_A_DROPOUT = 60

Fate = Literal["trained", "late", "dropped"]


@dataclass(frozen=True)
class Turn:
    """Says how one client's round went."""

    fate: Fate
    computing_seconds: float
    present_seconds: float
    """It spent so long on this round, working or waiting."""


def simulate(
    efforts: Mapping[int, Effort], server_round: int, settings: Settings
) -> tuple[float, dict[int, Turn]]:
    """Return the round's seconds, and each client's turn.

    It ends as a round of real devices would.
    """
    computing, dropouts = {}, []
    for client, effort in efforts.items():
        slow, gone, when = rng(settings.seed, "clock", server_round, client).random(3).tolist()
        factor = effort.kind.straggle_factor if slow < effort.kind.straggle else 1
        computing[client] = factor * effort.computing_seconds
        if gone < effort.kind.dropout:
            dropouts.append((when, client))
    # A real round with too few replies is tried again. Here the last to drop out are spared.
    dropped = {
        c: when for when, c in sorted(dropouts)[: max(0, len(efforts) - settings.least_updates)]
    }
    computing |= {client: when * computing[client] for client, when in dropped.items()}

    ends = {c: computing[c] + effort.other_seconds for c, effort in efforts.items()}
    ends |= {client: ends[client] - efforts[client].upload_seconds for client in dropped}
    arrivals = sorted(end for client, end in ends.items() if client not in dropped)
    noticed = [ends[client] + SECONDS_TO_NOTICE_A_DROPOUT for client in dropped]
    seconds = max([0, *arrivals, *noticed])
    if (awaited := settings.replies_awaited(len(efforts))) <= len(arrivals):
        # An allocation may aim at the deadline itself, and rounding must not make that late.
        seconds = min(seconds, max([settings.round_deadline * (1 + 1e-9), *arrivals[:awaited]]))

    def turn(client: int) -> Turn:
        if client in dropped:
            return Turn("dropped", computing[client], ends[client])
        fate: Fate = "late" if ends[client] > seconds else "trained"
        return Turn(fate, computing[client], max(seconds, ends[client]))

    return seconds, {client: turn(client) for client in efforts}
