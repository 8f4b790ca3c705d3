"""`fade doctor --profile`: this machine as a kind of device, for a fleet file."""

import time
from collections.abc import Sequence

import torch

from fade_flower.app.cli.trial import Step
from fade_flower.core.hardware import describe
from fade_flower.core.options.budgets import size_text
from fade_flower.methods.energy import sensors
from fade_flower.methods.energy.meter import measured

SECONDS_IDLE, SECONDS_AT_WORK = 3.0, 5.0

TEMPLATE = """\
# Written by `fade doctor` on: {hardware}
[kinds.this-machine]
memory = "{memory}"
gflops = {gflops:.4g}  # Measured: {work}.
{power}
# Assumed. Give this device's own link, and radio-watts if that is no cable.
down-mbps = 80
up-mbps = 20
# For an allocation to lower its frequency, add mhz and least-mhz.
"""
NO_POWER = "# No sensor gave its power. To model its energy, add watts and idle-watts."


def profile_text(steps: Sequence[Step], device: torch.device, budget: int, work: str) -> str:
    sensor = sensors.sensor_for(device)
    with measured(sensor) as at_rest:
        time.sleep(SECONDS_IDLE if sensor else 0)
    for step in steps:  # The first also pays for loading kernels.
        step.timed()
    flops, seconds = 0, 0.0
    with measured(sensor) as at_work:
        while not flops or seconds < SECONDS_AT_WORK:
            flops += sum(step.flops for step in steps)
            seconds += sum(step.timed() for step in steps)
    power, watts = NO_POWER, [r.joules / r.seconds for r in (*at_rest, *at_work) if r.joules]
    if sensor and len(watts) == 2 and watts[1] > 1.01 * watts[0]:
        source = f"# Measured by {sensor.name}."
        power = f"watts = {watts[1]:.4g}  {source}\nidle-watts = {watts[0]:.4g}  {source}"
    return TEMPLATE.format(
        hardware=describe(device),
        memory=size_text(budget),
        gflops=flops / seconds / 1e9,
        work=work,
        power=power,
    )
