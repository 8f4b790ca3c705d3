"""The noise and the collector that a run's privacy settings ask for."""

from fade_flower.errors import FadeError
from fade_flower.federation.server.collector import Collector
from fade_flower.federation.server.protection import Noise, Protection
from fade_flower.federation.strategies.hooks import supports_privacy
from fade_flower.federation.strategies.modular import ModularStrategy
from fade_flower.federation.strategies.statistics import check_no_statistics
from fade_flower.methods.privacy.ckks import require_tenseal
from fade_flower.methods.privacy.encrypted_collector import EncryptedCollector, check_sizes
from fade_flower.methods.privacy.masked_collector import MaskedCollector


def protection_for(strategy: ModularStrategy) -> Protection:
    return Protection(_noise(strategy), _collector(strategy))


def _noise(strategy: ModularStrategy) -> Noise | None:
    if not strategy.settings.is_private:
        return None
    if not supports_privacy(type(strategy)) or strategy.rule.needs_singles:
        raise FadeError(
            f"strategy: under {strategy.settings.strategy}, differential privacy cannot bound one "
            "client's effect. Choose one that declares supports_privacy, such as fade or fedavg."
        )
    check_no_statistics(strategy.experiment.architecture)
    from fade_flower.methods.privacy.private_rounds import PrivateRounds  # A device lacks scipy.

    return PrivateRounds(strategy.experiment, uses_partitions=strategy.uses_partitions)


def _collector(strategy: ModularStrategy) -> type[Collector]:
    settings, experiment = strategy.settings, strategy.experiment
    if not settings.hidden_by:
        return Collector
    if strategy.rule.needs_singles:
        raise FadeError(
            f"strategy: {settings.strategy} needs single updates, which {settings.hidden_by} hides."
        )
    if not settings.is_encrypted:
        return MaskedCollector
    require_tenseal()
    plans = experiment.plans_in_use if strategy.uses_partitions else [experiment.whole_plan]
    if experiment.data:  # Otherwise devices bring their own budgets, and each round checks.
        check_sizes(experiment.architecture, {module for plan in plans for module in plan.modules})
    return EncryptedCollector
