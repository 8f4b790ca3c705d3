"""The round loop. Flower's `Strategy.start` can neither resume, nor stop when all clients fail."""

import copy
import logging
import time
from collections.abc import Mapping
from dataclasses import asdict
from typing import TYPE_CHECKING, Any, NamedTuple

from flwr.app import Array, ArrayRecord, ConfigRecord, MetricRecord

from fade_flower.app.runs.data_warnings import data_warnings, duplicate_facts
from fade_flower.app.runs.folder import RunFolder
from fade_flower.app.runs.kept_rounds import BEST_ROUND, keep_checkpoint
from fade_flower.app.runs.loggers import Send, line_of_test, logging_to
from fade_flower.app.runs.migrations import migrated_checkpoint
from fade_flower.app.runs.outcome_warnings import (
    bounding_warnings,
    collapse_warnings,
    untrained_warnings,
    weakness_warnings,
)
from fade_flower.app.runs.recording import PATHS, total_costs
from fade_flower.app.runs.result_lines import LAST_MODEL, kept_lines, privacy_lines, result_lines
from fade_flower.app.runs.saving import FrozenFile, saving_aside
from fade_flower.app.runs.trained import ORIGIN, outputs_record
from fade_flower.app.serving.collapse_guard import CollapseGuard
from fade_flower.app.serving.keeping import KEEPERS, Last
from fade_flower.core.models.architecture import KEPT, Tensors, names_of, released
from fade_flower.federation.data.duplicates import Duplicates
from fade_flower.federation.progress import RoundLines
from fade_flower.federation.server.evaluator import Evaluator
from fade_flower.federation.server.exchange import exchange
from fade_flower.federation.server.failures import NoMoreRounds, RoundLost
from fade_flower.federation.server.replies import has_update
from fade_flower.federation.server.roster import Roster
from fade_flower.federation.server.round_hook import Line
from fade_flower.federation.wire.arrays import decode, encode

if TYPE_CHECKING:
    from fade_flower.strategies import ModularStrategy

log = logging.getLogger(__name__)

MOST_TRIES = 10


class Finished(NamedTuple):
    line: Line
    seconds: float


class Checkpoint(NamedTuple):
    arrays: Mapping[str, Array]
    facts: Mapping[str, Any]
    """These go into the summary."""
    failure: Exception | None
    """This is what its round's validation raised."""


def train(strategy: "ModularStrategy", evaluator: Evaluator, folder: RunFolder) -> None:
    """Run the rounds that are left, test the model, and log the result."""
    settings = evaluator.experiment.settings
    with evaluator.roster.opened, logging_to(folder, settings) as send:
        summary = _test(*_train(strategy, evaluator, folder, send), evaluator, folder)
        send(line_of_test(summary))
    for text in (*result_lines(summary), *kept_lines(summary), *privacy_lines(summary)):
        log.info(text)
    log.info("Run folder: %s", folder.path)


def _train(
    strategy: "ModularStrategy", evaluator: Evaluator, folder: RunFolder, send: Send
) -> tuple[ArrayRecord, Last]:
    """Run the rounds that are left, and return the last model and the keeper of another."""
    experiment = evaluator.experiment
    settings, hook = experiment.settings, evaluator.roster.hook
    done, last = folder.rounds_done(), settings.num_server_rounds
    start = folder.read_tensors(folder.checkpoint) if done else experiment.start_tensors()
    start = migrated_checkpoint(start, settings.strategy)
    experiment.survey(start)
    if not done and (origin := experiment.architecture.backbone.origin):
        folder.update_summary(**{ORIGIN: asdict(origin)})
    arrays = ArrayRecord(encode(start))
    guard, keeper = CollapseGuard(experiment, arrays), KEEPERS[settings.keep](experiment, arrays)
    lines, paths = RoundLines(last), set(folder.read_summary().get(PATHS, ()))

    def model_in(checkpoint: Tensors) -> Tensors:
        tensors = released(checkpoint)
        return {name: tensors[name] for name in names_of(experiment.architecture.layers)}

    frozen = FrozenFile(folder, experiment.architecture, decode(arrays))
    if frozen.tensors:  # The model would repeat them in each round, so it waits for the run's end.
        folder.model.unlink(missing_ok=True)
    elif done:  # A kill may have left the model a round ahead of the checkpoint.
        folder.save_model(model_in(start), done)
    del start
    folder.update_summary(**hook.add_up(folder.read_metrics()))
    strategy.summary()
    log.info("%s %s", f"Resuming after round {done} in" if done else "Writing to", folder.path)

    def save(rounds: list[Finished], checkpoint: Checkpoint) -> None:
        """Save these rounds and the checkpoint of the last, and log them.

        A validation that has failed ends the run, but only once its round is safe.
        """
        line, (arrays, facts, failure) = rounds[-1].line, checkpoint
        if settings.evaluate_beside:
            live = {name: each for name, each in arrays.items() if not name.startswith(KEPT)}
            failure = _validate(line, ArrayRecord(live), evaluator)
        tensors, saved = decode(arrays), [each.line for each in rounds]
        model = model_in(tensors)
        outputs = outputs_record(experiment.architecture, model, line["round"])
        stored, totals = frozen.left_out_of(tensors), {**hook.add_up(saved), **outputs, **facts}
        if settings.keeps(line["round"]):
            keep_checkpoint(folder, stored, line["round"])
        folder.add_lines(saved[:-1])
        folder.save_round(line, stored, None if frozen.tensors else model, totals)
        for each, seconds in rounds:
            lines.log(each, seconds)
            send(each)
            try:
                strategy.log_round(copy.deepcopy(each))
            except Exception as error:  # A dashboard that is down should not cost a run.
                log.warning("log_round failed in round %d: %r", each["round"], error)
        if failure:
            log.info("Round %d is saved without its validation. --resume goes on.", line["round"])
            raise failure

    with saving_aside(save) as saver:
        for server_round in range(done + 1, last + 1):
            began, line = time.monotonic(), Line(round=server_round)
            try:
                with hook.training(line):
                    updated, metrics = _trained(server_round, arrays, strategy, evaluator.roster)
                    arrays = updated or arrays
                    line |= metrics or {}
            except NoMoreRounds as reason:
                folder.update_summary(stopped_early=str(reason))
                break
            # A path can tell of a client's device, and so of who was sampled.
            if not (settings.is_private or evaluator.roster.paths <= paths):
                paths |= evaluator.roster.paths
                folder.update_summary(**{PATHS: sorted(paths)})
            failure = None if settings.evaluate_beside else _validate(line, arrays, evaluator)
            arrays, seconds = guard.review(line, arrays), time.monotonic() - began
            keeper.review(line, arrays)
            if not settings.is_private:  # A round's length would tell of who was sampled.
                line["seconds"] = round(seconds, 3)
            state = {**arrays, **guard.state(), **keeper.state}
            saver.add(Finished(line, seconds), Checkpoint(state, keeper.facts(), failure))
            # A client keeps its state for only one round behind, and so does the record of sums.
            if failure or strategy.store or settings.hidden_by:
                saver.wait()
            elif _is_worth_saving(server_round, evaluator.roster):
                saver.start()

    if frozen.tensors and (done := folder.rounds_done()):
        folder.save_model(model_in(decode({**arrays, **keeper.state})), done)
    return arrays, keeper


def _test(
    arrays: ArrayRecord, keeper: Last, evaluator: Evaluator, folder: RunFolder
) -> dict[str, Any]:
    """Test the kept model, mark the run as finished, and return its summary."""
    experiment, kept = evaluator.experiment, ArrayRecord({**arrays, **keeper.state})
    settings = experiment.settings
    log.info("Testing the model")
    report, history = evaluator.test(kept) | keeper.facts(), folder.read_metrics()
    if keeper.state:
        is_last = report.get(BEST_ROUND) == len(history)
        last_model = report if is_last else evaluator.test(arrays)
        report[LAST_MODEL] = {k: v for k, v in last_model.items() if k.endswith("_accuracy")}
    if bounded := bounding_warnings(history):
        report["warnings"] = [*report.get("warnings", ()), *bounded]
    if experiment.data is None:
        told = evaluator.requests.duplicates.values()
        report |= duplicate_facts(sum(told, Duplicates()), settings)
    report["warnings"] += data_warnings(folder.read_summary() | report, settings)
    if settings.traits.is_classifier:
        report["warnings"] += collapse_warnings(history)
        report["warnings"] += untrained_warnings(experiment.architecture.layers, history)
        report["warnings"] += weakness_warnings(
            report, settings, len(experiment.architecture.spec.classes)
        )
    folder.update_summary(status="finished", **report, costs=total_costs(history))
    return folder.read_summary()


def _is_worth_saving(server_round: int, roster: Roster) -> bool:
    """Return whether to save this round at once, however quick it was.

    That is so if it has cost privacy or devices' work, or if it is kept or validated.
    """
    settings = roster.settings
    is_marked = settings.keeps(server_round) or settings.validates(server_round)
    return is_marked or settings.is_private or bool(roster.devices)


def _validate(line: Line, arrays: ArrayRecord, evaluator: Evaluator) -> Exception | None:
    """Add the validation to the line if this round has one, and return its error if it fails."""
    if evaluator.experiment.settings.validates(line["round"]):
        try:
            with evaluator.roster.hook.validating(line):
                line |= evaluator.validation(arrays)
        except Exception as error:
            return error
    return None


def _trained(
    server_round: int, arrays: ArrayRecord, strategy: "ModularStrategy", roster: Roster
) -> tuple[ArrayRecord | None, MetricRecord | None]:
    """Run one round, and try it again if it is lost. Return the new arrays and its metrics."""

    def attempt() -> tuple[ArrayRecord | None, MetricRecord | None]:
        roster.await_enough()
        messages = strategy.configure_train(server_round, arrays, ConfigRecord(), roster.grid)
        return strategy.aggregate_train(server_round, exchange(roster, messages, has_update))

    for _ in range(MOST_TRIES - 1):
        try:
            return attempt()
        except RoundLost as loss:
            log.warning("%s. Trying again", str(loss).rstrip("."))
    return attempt()
