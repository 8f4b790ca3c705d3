"""From a plan to the job of one client in one round."""

import math

from fade_flower.core.models.architecture import Span
from fade_flower.core.options.client import ClientOptions
from fade_flower.core.partition.costs import Costs
from fade_flower.core.partition.plans import Plan
from fade_flower.core.training.job import Job
from fade_flower.core.training.memory_plan import MemoryPlan
from fade_flower.core.training.recipe import RoundRecipe, recipe
from fade_flower.core.training.ways import HEADS
from fade_flower.core.training.ways.way import Way


def job_of(
    costs: Costs,
    plan: Plan,
    server_round: int,
    client: int,
    module: Span,
    memory_plan: MemoryPlan | None = None,
    least_attack_steps: int = 0,
) -> Job:
    """Return the job of training this module. Without `memory_plan`, it must be the plan's own."""

    def make(way: Way, span: Span, own: MemoryPlan) -> Job:
        return Job(
            client=client,
            server_round=server_round,
            module=span,
            output_shape=costs.features[span.stop].shape,
            recipe=module_recipe(costs, costs.options, server_round, span, least_attack_steps, way),
            memory_plan=own,
            budget=str(plan.budget),
            way_name=way.name,
            gpu=plan.gpu,
            limit=plan.limit,
            needs=costs.needs,
        )

    if module == costs.whole and plan.way.trains_all:
        return plan.way.job(module, plan.stages(module, costs), make)
    way = plan.way if module == costs.whole else plan.way.for_one_module
    return make(way, module, memory_plan or plan.memory_plan[module])


def module_recipe(
    costs: Costs,
    options: ClientOptions,
    server_round: int,
    module: Span,
    least_attack_steps: int = 0,
    way: Way = HEADS,
) -> RoundRecipe:
    architecture, attacked = costs.architecture, costs.attacked(module).start
    has_head = module.stop < len(architecture.layers) and way.has_heads
    features = costs.features[attacked]
    return recipe(
        options,
        server_round,
        input_cut=architecture.cut_name(attacked) if attacked else None,
        output_cut=architecture.cut_name(module.stop) if has_head else None,
        bounds=features.bounds,
        size_ratio=math.prod(features.shape) / math.prod(architecture.input_shape),
        least_steps=least_attack_steps,
    )


def planned_memory(costs: Costs, job: Job) -> int:
    """Return the job's peak bytes."""
    stages = {each.module: each.memory_plan for each in job.stages or [job]}
    return job.way.memory(costs.under(job.way).on(job.gpu), stages, job.recipe.objective)
