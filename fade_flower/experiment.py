"""All that follows from the settings before the first round. Bad input fails here, not later."""

from fade_flower.data.federated import load_data
from fade_flower.hardware import pick_device
from fade_flower.models.architecture import Architecture, Span, Tensors
from fade_flower.partition.costs import Costs
from fade_flower.partition.planner import Plan, check_cut_names, deal_budgets, plan
from fade_flower.seeds import draw_seed, rng, seeded_torch
from fade_flower.settings import Settings
from fade_flower.training.local import Job
from fade_flower.training.recipe import recipe


class Experiment:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.device = pick_device(settings.device)
        self.data = load_data(settings)
        self.architecture = Architecture(settings.model, self.data.spec, settings.norm)
        self.costs = Costs(self.architecture, settings)
        check_cut_names(self.costs)
        self.plans = [plan(budget, self.costs) for _, budget in settings.budgets.shares]
        self._plan_of_client = deal_budgets(settings)

    def plan_of(self, client: int) -> Plan:
        return self.plans[int(self._plan_of_client[client])]

    def job(self, server_round: int, client: int, module: Span) -> Job:
        architecture, features = self.architecture, self.costs.features
        has_head = module.stop < len(architecture.layers)
        numbers = recipe(
            self.settings,
            server_round,
            input_cut=architecture.cut_name(module.start) if module.start else None,
            output_cut=architecture.cut_name(module.stop) if has_head else None,
            bounds=features[module.start].bounds,
        )
        budget = str(self.plan_of(client).budget)
        return Job(client, server_round, module, features[module.stop].shape, numbers, budget)

    def start_tensors(self) -> Tensors:
        """The backbone, and a head at every cut, so that any partition finds its heads."""
        architecture = self.architecture
        with seeded_torch(draw_seed(rng(self.settings.seed, "weights"))):
            tensors = dict(architecture.build().state_dict())
            for stop in range(1, len(architecture.layers)):
                tensors |= architecture.build_head(
                    stop, self.costs.features[stop].shape
                ).state_dict()
        return tensors
