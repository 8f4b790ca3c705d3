"""From a plan to the job of one client in one round."""

import math
from dataclasses import replace
from functools import partial

from fade_flower.core.models.architecture import Span
from fade_flower.core.options.client import ClientOptions
from fade_flower.core.partition.costs import Costs
from fade_flower.core.partition.plans import Plan
from fade_flower.core.training.job import Job
from fade_flower.core.training.memory_plan import PLAIN, MemoryPlan
from fade_flower.core.training.recipe import RoundRecipe, recipe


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
    if plan.in_turn and module == costs.whole:
        alone = partial(job_of, costs, replace(plan, in_turn=False), server_round, client)
        stages = (alone(each, None, least_attack_steps) for each in plan.stages(module, costs))
        return replace(alone(module, PLAIN, least_attack_steps), stages=tuple(stages))
    return Job(
        client=client,
        server_round=server_round,
        module=module,
        output_shape=costs.features[module.stop].shape,
        recipe=module_recipe(
            costs, costs.options, server_round, module, least_attack_steps, is_exact=plan.is_exact
        ),
        memory_plan=memory_plan or plan.memory_plan[module],
        budget=str(plan.budget),
        has_suffix=plan.is_exact,
        gpu=plan.gpu,
        limit=plan.limit,
        needs=costs.needs,
    )


def module_recipe(
    costs: Costs,
    options: ClientOptions,
    server_round: int,
    module: Span,
    least_attack_steps: int = 0,
    *,
    is_exact: bool = False,
) -> RoundRecipe:
    architecture, attacked = costs.architecture, costs.attacked(module).start
    has_head = module.stop < len(architecture.layers) and not is_exact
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
    costs, objective = costs.by_loss(is_exact=job.has_suffix).on(job.gpu), job.recipe.objective
    if job.stages:
        return costs.memory_in_stages({s.module: s.memory_plan for s in job.stages}, objective)
    return costs.memory(job.module, job.memory_plan, objective)
