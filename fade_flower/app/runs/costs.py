"""What a run cost its clients, from its metrics. Memory and compute are the planner's model."""

from collections.abc import Mapping, Sequence
from typing import Any


def total_costs(lines: Sequence[Mapping[str, Any]]) -> dict[str, int]:
    jobs = [
        job
        for line in lines
        for job in zip(line["budget_bytes"], line["memory_bytes"], strict=True)
    ]
    least = min(budget for budget, _ in jobs)
    return {
        "peak_memory_bytes": max(memory for _, memory in jobs),
        "least_budget_bytes": least,
        "least_budget_peak_memory_bytes": max(memory for budget, memory in jobs if budget == least),
        "jobs": len(jobs),
        "jobs_over_budget": sum(memory > budget for budget, memory in jobs),
        **{key: sum(line[key] for line in lines) for key in ("flops", "bytes_down", "bytes_up")},
    }
