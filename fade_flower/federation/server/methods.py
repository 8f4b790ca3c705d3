"""The server's half of a client's method: the tensors that the two share."""

from collections import Counter
from collections.abc import Container, Iterable

import torch

from fade_flower.core.models.architecture import SERVER_STATE, Tensors, blanks_of, under
from fade_flower.core.training.job import Job
from fade_flower.core.training.methods import Method, Needs, combined
from fade_flower.core.training.objectives import objective_for
from fade_flower.core.training.recipe import recipe
from fade_flower.core.updates.sums import not_finite
from fade_flower.errors import FadeError
from fade_flower.federation.experiment import Experiment
from fade_flower.federation.server.collector import Outcome


class ServerHalf:
    def __init__(self, experiment: Experiment) -> None:
        """Set up the method's server half, or raise FadeError if it would defeat privacy."""
        settings, needs = experiment.settings, experiment.costs.needs or Needs()
        self._experiment, self.clients_keep_state = experiment, bool(needs.kept)
        self._objective = objective_for(recipe(settings, 1).objective)
        who = f"objective: {settings.objective}"
        if settings.is_private and needs.has_tensors:
            raise FadeError(
                f"{who} has tensors of its own, which carry a client's data from round to round "
                "past the noise of differential privacy. Choose one of the two."
            )
        if settings.hidden_by and needs.shared:
            raise FadeError(
                f"{who} sends tensors of its own, which {settings.hidden_by} does not hide. "
                "Choose one of the two."
            )

    def lacking(self, jobs: Iterable[Job], held: Container[str]) -> Tensors:
        """Return zeros for each shared tensor that these jobs are the first to need."""
        blanks = Tensors()
        for job in {job.kind: job for job in jobs if job.needs}.values():
            blanks |= blanks_of(job.shared_parts(self._experiment.architecture))
        return {n: torch.zeros_like(b, device="cpu") for n, b in blanks.items() if n not in held}

    def take(self, changed: Tensors, current: Tensors, outcome: Outcome, devices: int) -> Tensors:
        """Take the shared tensors' means out of `changed`. Return the server's new state."""
        settings, method = self._experiment.settings, self._objective
        if not (isinstance(method, Method) and method.shared):
            return {}
        parts = (job.shared_parts(self._experiment.architecture) for job, _ in outcome.done)
        counts = Counter(name for own in parts for name in blanks_of(own))
        clients = max(devices, settings.num_clients - len(settings.withdrawn_clients))
        new = {
            name: combined(method, name, current[name], changed.pop(name), min(1, count / clients))
            for name, count in counts.items()
            if name in changed
        }
        for name in not_finite(new):
            raise FadeError(f"objective: its combine has made {name} infinite.")
        return under(SERVER_STATE, new)
