"""What a run prints before its first round."""

import logging
from collections import Counter
from typing import TYPE_CHECKING

from fade_flower.federation.settings.choices import data_name
from fade_flower.federation.settings.pretrained import recipe_in_use

if TYPE_CHECKING:
    from fade_flower.federation.strategies.modular import ModularStrategy

log = logging.getLogger(__name__)


def announce(strategy: "ModularStrategy") -> None:
    settings, roster = strategy.settings, strategy.roster
    spec = strategy.experiment.architecture.spec
    log.info(
        "%s trains %s on %s (%d classes, %s): %d clients, %d a round",
        *(settings.strategy, settings.model, data_name(settings.dataset)),
        *(len(spec.classes), settings.task.shape_in_words(spec.shape)),
        *(settings.num_clients, settings.clients_per_round),
    )
    if len(roster.simulated) > 1:
        log.info(
            "  %d simulated nodes (num-supernodes) share the clients (num-clients). Their number "
            "changes only the speed",
            len(roster.simulated),
        )
    if settings.parent_strategy:
        log.info("  with the settings of %s", settings.parent_strategy)
    plans = list(map(strategy.plan_of, roster.clients()))
    by_label = {plan.label: plan for plan in plans}
    for label, count in Counter(plan.label for plan in plans).most_common():
        log.info("  %d on %s: %s", count, label, strategy.describe(by_label[label]))
    most = max((len(plan.modules) for plan in by_label.values()), default=1)
    groups = settings.clients_per_round // roster.least_group
    if settings.hidden_by and strategy.uses_partitions and groups < most:
        log.warning(
            "Under %s a module needs %d clients, so a round trains at most %d of %d modules. "
            "Raise clients-per-round or num-server-rounds, or try fade-auto",
            *(settings.hidden_by, roster.least_group, groups, most),
        )
    if settings.traits.is_classifier:
        step = f"{settings.server_optimizer} at {settings.server_learning_rate:g}"
        if step == "sgd at 1":
            momentum = settings.server_momentum
            step = f"a momentum of {momentum:g}" if momentum else "a plain step"
        log.info(
            "  by the recipe %s: %d rounds, local-steps = %s, batch-size = %d, and %s on the "
            "server",
            *(settings.recipe, settings.num_server_rounds, settings.local_steps.written()),
            *(settings.batch_size, step),
        )
    if recipe := recipe_in_use(settings.written()):
        listed = ", ".join(f"{key} = {str(value).lower()}" for key, value in recipe.items())
        log.info("  for a pretrained model: %s", listed)
