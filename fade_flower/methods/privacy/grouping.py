"""Moving clients between modules, so that each module's group is large enough to hide them."""

from collections import defaultdict
from collections.abc import Hashable

from numpy.random import Generator

from fade_flower.core.training.job import Job
from fade_flower.federation.server.collector import Move


def group_of(job: Job) -> Hashable:
    return job.module, job.width, job.group


def regrouped(jobs: list[Job], move: Move, least: int, draws: Generator) -> list[Job]:
    """Return the jobs, changed so that groups have `least` clients where that is possible.

    A group that is too small takes clients that others can spare, or merges with another.

    The order is drawn, so that no module is always the one to be given up. If budgets allow
    neither, the group stays as it is, and will sit the round out.
    """
    groups = defaultdict[Hashable, list[Job]](list)
    for job in (jobs[place] for place in draws.permutation(len(jobs))):
        groups[group_of(job)].append(job)
    for group in groups.values():
        while 0 < len(group) < least:
            others = sorted((g for g in groups.values() if g and g is not group), key=len)
            if not (
                _borrow(group, others, move, least)
                or any(_merge(group, other, move) for other in others)
                or any(_merge(other, group, move) for other in others)
            ):
                break
    return sorted((job for group in groups.values() for job in group), key=lambda job: job.client)


def _borrow(group: list[Job], others: list[list[Job]], move: Move, least: int) -> bool:
    offers = []
    for other in others:
        able = [(other, job, moved) for job in other if (moved := move(job, group[0].module))]
        offers += able[: max(0, len(other) - least)]
    if len(offers) < (lacking := least - len(group)):
        return False
    for other, job, moved in offers[:lacking]:
        other.remove(job)
        group.append(moved)
    return True


def _merge(group: list[Job], into: list[Job], move: Move) -> bool:
    moved = [each for job in group if (each := move(job, into[0].module))]
    if len(moved) < len(group):
        return False
    into += moved
    group.clear()
    return True
