"""After a round: saying how each device fared, and what follows from the failures."""

import logging
from collections import Counter

import torch
from flwr.app import MetricRecord

from fade_flower.core.models.architecture import Tensors
from fade_flower.core.options.budgets import size_text
from fade_flower.core.options.client import LEAST_FOR_A_MEDIAN
from fade_flower.core.partition.planner import finer_budget
from fade_flower.core.training.job import Job
from fade_flower.core.updates.bounding import Excess
from fade_flower.errors import FadeError
from fade_flower.federation.experiment import Experiment
from fade_flower.federation.server.collector import Outcome
from fade_flower.federation.server.roster import Roster
from fade_flower.federation.settings.clashes import ROBUST_AGGREGATIONS

log = logging.getLogger(__name__)

LOWERED = "lowered-budgets"


class NoMoreRounds(Exception):
    """A strategy raises this in place of a round, to finish the run for the reason given."""


class RoundLost(FadeError):
    """This is raised when too few devices have trained, for a reason that may pass."""


class Warnings:
    """Logs the warnings that a run gives only once."""

    def __init__(self) -> None:
        self._given: set[str] = set()

    def once(self, kind: str, text: str) -> None:
        if kind not in self._given:
            self._given.add(kind)
            log.warning("%s", text)


def review(
    server_round: int, outcome: Outcome, experiment: Experiment, roster: Roster, warn: Warnings
) -> None:
    """Say how the round's clients fared, and raise if too few trained.

    The error is RoundLost if another try may go better.
    """
    settings, needed = experiment.settings, experiment.settings.least_updates
    on_devices = [job for job in outcome.jobs if job.client in outcome.devices]
    short = [job for job in on_devices if job.client in outcome.out_of_memory]
    lowered = {job.client: _lower_budget(job, experiment, roster) for job in short}
    if settings.is_private:  # A line about a client would show that it was sampled.
        for client in outcome.failed:
            cause = _cause(client, outcome)
            warn.once(cause, f"Updates are being lost, as {cause}. A private run names no client")
        return
    for job in on_devices:
        _log_device(job, outcome, experiment)
    _note_status(on_devices, outcome, experiment, roster)
    for client, budget in lowered.items():
        _log_lowered(client, budget, experiment, roster)
    if (count := len(outcome.trained)) < needed and not outcome.may_be_empty:
        reasons = Counter(outcome.failed.values())
        reason = max(reasons, key=reasons.__getitem__, default="no more could be sampled")
        who = f"Only {count} of min-replies, {needed}, trained" if count else "Every client failed"
        absent = outcome.silent & outcome.devices | outcome.held_back
        may_pass = any(lowered.values()) or bool(absent)
        if not may_pass and len(set(roster.clients()) - outcome.failed.keys()) >= needed:
            # The fault may be theirs alone, such as an empty folder. The next try takes others.
            may_pass = roster.pass_over(outcome.failed.keys() & outcome.devices)
        raise (RoundLost if may_pass else FadeError)(f"{who} in round {server_round}: {reason}")
    for client, reason in sorted(outcome.failed.items()):
        log.warning("Round %d goes on without client %d: %s", server_round, client, reason)
    log_bounded(server_round, outcome)
    if settings.aggregation in ROBUST_AGGREGATIONS:
        _warn_of_plain_means(server_round, outcome, experiment, warn)


def log_bounded(server_round: int, outcome: Outcome) -> None:
    for client, excess in sorted(outcome.bounded.items()):
        log.warning("Round %d bounds client %d: %s", server_round, client, _excess_text(excess))


def _excess_text(excess: Excess) -> str:
    return (
        f"its update changed the {excess.kind} of {excess.part} by {excess.times:.3g} times the "
        "usual length, and was shortened (update-bound)"
    )


def _cause(client: int, outcome: Outcome) -> str:
    if client in outcome.out_of_memory:
        return "devices run out of memory"
    if client in outcome.held_back:
        return "devices are held back by daily-writes"
    return "devices do not answer" if client in outcome.silent else "training fails on clients"


def _warn_of_plain_means(
    server_round: int, outcome: Outcome, experiment: Experiment, warn: Warnings
) -> None:
    counts = Counter(at for job, _ in outcome.done for at in range(*job.module))
    for at in (at for at, count in sorted(counts.items()) if count < LEAST_FOR_A_MEDIAN):
        warn.once(
            "plain mean",
            f"In round {server_round}, only {counts[at]} of the clients trained layer "
            f"{experiment.architecture.layers[at].name}. With under {LEAST_FOR_A_MEDIAN}, "
            f"{experiment.settings.aggregation} is the plain mean. Raise clients-per-round",
        )


def _log_device(job: Job, outcome: Outcome, experiment: Experiment) -> None:
    line = f"  client {job.client}  {experiment.architecture.label(job.module)}  "
    if (report := outcome.trained.get(job.client)) is None:
        log.info("%s%s", line, "held back" if job.client in outcome.held_back else "failed")
        return
    planned = experiment.memory_of(job)
    line += f"{report.seconds:.1f} s  {size_text(planned)} planned, "
    line += f"{size_text(report.peak_bytes)} in the job's whole process"
    if claimed := outcome.claimed.get(job.client):
        line += f"  its {claimed:,} samples count as {report.samples:,} (max-samples)"
    log.info("%s", line)


def _note_status(jobs: list[Job], outcome: Outcome, experiment: Experiment, roster: Roster) -> None:
    for job in (job for job in jobs if job.client not in outcome.held_back):
        client, report = job.client, outcome.trained.get(job.client)
        excess = outcome.bounded.get(client)
        error = _excess_text(excess) if excess else outcome.failed.get(client)
        roster.status.note(
            client,
            round=job.server_round,
            module=experiment.architecture.label(job.module),
            seconds=report and report.seconds,
            peak_bytes=report and report.peak_bytes,
            **({"budget_bytes": budget} if (budget := roster.own_budget(client)) else {}),
            **({} if error is None else {"error": error}),
        )
    roster.status.save()


def _lower_budget(job: Job, experiment: Experiment, roster: Roster) -> int | None:
    plan = experiment.plan_of(job.client, *roster.means(job.client))
    if budget := finer_budget(plan, experiment.memory_of(job), experiment.costs):
        try:
            experiment.plan_of(job.client, budget, *roster.means(job.client)[1:])
        except FadeError:  # With less memory, it would need more of its disk than it has.
            return None
        roster.lowered[job.client] = budget
    return budget


def _log_lowered(client: int, budget: int | None, experiment: Experiment, roster: Roster) -> None:
    if budget is None:
        log.warning("Client %d ran out of memory, and no partition is finer", client)
    else:
        finer = experiment.plan_of(client, *roster.means(client))
        log.warning(
            "Client %d ran out of memory. From now on it has %s, in %d modules",
            *(client, size_text(budget), len(finer.modules)),
        )


def device_metrics(outcome: Outcome) -> MetricRecord:
    """Return the time and the peak memory that each device measured for itself."""
    reports = {c: outcome.trained[c] for c in sorted(outcome.devices & outcome.trained.keys())}
    metrics = MetricRecord()
    if reports:
        metrics["devices"] = list(reports)
        metrics["device_seconds"] = [report.seconds for report in reports.values()]
        metrics["device_peak_bytes"] = [report.peak_bytes for report in reports.values()]
    return metrics


def saved_budgets(roster: Roster) -> Tensors:
    return {LOWERED: torch.tensor(sorted(roster.lowered.items()))} if roster.lowered else {}


def restore_budgets(roster: Roster, state: Tensors) -> None:
    if LOWERED in state:
        roster.lowered = dict(state[LOWERED].tolist()) | roster.lowered
