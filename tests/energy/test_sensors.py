"""Sensors, on directory trees that are laid out like each board's."""

import itertools
import sys
import time
from types import SimpleNamespace

import pytest
import torch
from helpers import CPU

from fade_flower.methods.energy import sensors
from fade_flower.methods.energy.meter import Reading, measured
from fade_flower.methods.energy.sensors import PowerSensor, sensor_for
from fade_flower.methods.energy.sharing import by_node

SUM = {7: ("sum of shunt voltages", 0, 9000)}
NANO = {"1-0040/hwmon/hwmon3": SUM | {1: ("VDD_IN", 5000, 1400), 2: ("VDD_CPU_GPU_CV", 5000, 500)}}
AGX = {
    "1-0040/hwmon/hwmon1": SUM
    | {
        1: ("VDD_GPU_SOC", 20000, 500),
        2: ("VDD_CPU_CV", 20000, 100),
        3: ("VIN_SYS_5V0", 5000, 800),
    },
    "1-0041/hwmon/hwmon2": {1: ("NC", 0, 0), 2: ("VDDQ_VDD2_1V8AO", 5000, 200)},
}
THOR = {
    "2-0040/hwmon/hwmon4": SUM
    | {
        1: ("VDD_GPU", 20000, 2000),
        2: ("VDD_CPU_SOC_MSS", 20000, 500),
        3: ("VIN_SYS_5V0", 5000, 1000),
    }
}


def write(folder, **files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, value in files.items():
        (folder / name).write_text(f"{value}\n")


@pytest.mark.parametrize(
    ("chips", "has_ina238", "watts"),
    [(NANO, 0, 7), (NANO, 1, 7), (AGX, 0, 10 + 2 + 4), (THOR, 0, 40 + 10 + 5), (THOR, 1, 28 * 2.5)],
)
def test_a_jetsons_total_counts_each_rail_once(tmp_path, chips, has_ina238, watts):
    if has_ina238:  # Its in0 is the voltage across the shunt.
        vin = tmp_path / "bus/i2c/drivers/ina238/2-0044/hwmon/hwmon5"
        write(vin, in0_input=5, in1_input=28000, curr1_input=2500)
    for chip, rails in chips.items():
        for n, (label, volts, amps) in rails.items():
            files = {f"in{n}_label": label, f"in{n}_input": volts, f"curr{n}_input": amps}
            write(tmp_path / "bus/i2c/drivers/ina3221" / chip, **files)
    assert sensor_for(torch.device("cuda"), tmp_path).watts() == pytest.approx(watts)
    with measured(sensor_for(CPU, tmp_path)) as readings:
        pass
    assert readings[0].source == ("INA238" if watts == 70 else "INA3221")


def test_rapl_adds_packages_and_memory_across_a_wrap(tmp_path):
    zones = {"0": "package-0", "0:0": "core", "0:1": "dram", "1": "package-1", "2": "psys"}
    folders = {name: tmp_path / f"class/powercap/intel-rapl:{n}" for n, name in zones.items()}
    folders["twin"] = tmp_path / "class/powercap/intel-rapl-mmio:0"
    for name, folder in folders.items():
        name = name.replace("twin", "package-0")
        write(folder, name=name, energy_uj=90_000_000, max_energy_range_uj=100_000_000)
    increments = sensor_for(CPU, tmp_path).increments()
    assert next(increments) == 0
    for name, folder in folders.items():
        write(folder, energy_uj=5_000_000 if name == "package-0" else 91_000_000)
    assert next(increments) == pytest.approx(15 + 1 + 1)


def test_a_sensor_that_cannot_be_read_is_none(tmp_path):
    assert sensor_for(CPU, tmp_path / "bare") is None
    write(zone := tmp_path / "class/powercap/intel-rapl:0", name="package-0", max_energy_range_uj=9)
    (zone / "energy_uj").mkdir()  # Most systems let only root read it.
    assert sensor_for(CPU, tmp_path) is None


def test_nvml_reads_torchs_card_and_may_have_no_power(tmp_path, monkeypatch):
    import pynvml

    def power(handle):
        if handle != "GPU-b":
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        return 250_000

    calls = {"nvmlInit": list, "nvmlDeviceGetHandleByUUID": str, "nvmlDeviceGetPowerUsage": power}
    monkeypatch.setitem(sys.modules, "pynvml", SimpleNamespace(NVMLError=pynvml.NVMLError, **calls))
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda device: SimpleNamespace(uuid="ab"[device.index])
    )
    assert sensor_for(torch.device("cuda", 0), tmp_path) is None
    assert sensor_for(torch.device("cuda", 1), tmp_path).watts() == 250


@pytest.mark.parametrize(("has_instant", "watts", "least_seconds"), [(1, 300, 1), (0, 180, 10)])
def test_nvml_avoids_the_average_over_a_second(
    tmp_path, monkeypatch, has_instant, watts, least_seconds
):
    import pynvml

    def fields(handle, asked):
        field = pynvml.c_nvmlFieldValue_t(nvmlReturn=pynvml.NVML_ERROR_NOT_SUPPORTED)
        if has_instant and asked == [186]:  # NVML_FI_DEV_POWER_INSTANT in nvml.h.
            field.nvmlReturn, field.value.uiVal = 0, 300_000
        return [field]

    monkeypatch.setattr(pynvml, "nvmlInit", list)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", str)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetFieldValues", fields)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetPowerUsage", lambda handle: 180_000)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(uuid="a"))
    sensor = sensor_for(torch.device("cuda", 0), tmp_path)
    assert (sensor.watts(), sensor.least_seconds) == (watts, least_seconds)


def test_a_step_in_power_is_read_to_within_3_percent_over_two_seconds(monkeypatch):
    sensor = PowerSensor("NVML", itertools.chain([0], itertools.repeat(100)).__next__)
    clock = itertools.count(0, sensor.seconds_between_samples)
    monkeypatch.setattr(sensors, "time", SimpleNamespace(monotonic=clock.__next__))
    samples = 1 + round(2 / sensor.seconds_between_samples)
    assert sum(itertools.islice(sensor.increments(), samples)) == pytest.approx(200, rel=0.03)


@pytest.mark.gpu
def test_nvml_agrees_with_nvidia_smi():
    import subprocess

    sensor = sensor_for(torch.device("cuda", 0))
    if not sensor or sensor.name != "NVML":
        pytest.skip("this GPU gives NVML no power")
    query = ["--query-gpu=power.draw", "--format=csv,noheader,nounits", f"--id={sensor.part}"]
    shown, square, began = [], torch.randn(8192, 8192, device="cuda"), time.monotonic()
    with measured(sensor) as readings:
        while time.monotonic() < began + 20:
            for _ in range(20):
                square @ square
            shown.append(float(subprocess.check_output(["nvidia-smi", *query])))
            torch.cuda.synchronize()
    watts = readings[0].joules / readings[0].seconds
    assert watts == pytest.approx(sum(shown) / len(shown), rel=0.1)


def test_power_is_integrated_by_trapezoids(monkeypatch):
    monkeypatch.setattr(sensors, "time", SimpleNamespace(monotonic=iter([0, 2, 3]).__next__))
    increments = PowerSensor("NVML", iter([10, 20, 40]).__next__).increments()
    assert [next(increments) for _ in range(3)] == [0, 30, 30]


def failing():
    raise OSError


@pytest.mark.parametrize(("watts", "least"), [(lambda: 5, 3600), (lambda: 0, 0), (failing, 0)])
def test_a_short_window_or_a_dead_sensor_is_not_measured(watts, least):
    with measured(PowerSensor("NVML", watts, least_seconds=least)) as readings:
        pass
    assert readings[0].joules is None


def test_nodes_that_share_a_card_do_not_each_claim_it():
    def reading(sensor, began, seconds, joules):
        return Reading(source="NVML", sensor=sensor, began=began, seconds=seconds, joules=joules)

    # Card a draws 100 W for 6 s. Node 3's window is too short, but lies within those.
    heard = [reading("a", 0, 4, 400), reading("a", 2.5, 3.5, 350), reading("a", 3, 0.5, None)]
    heard += [reading("b", 0, 4, 40), reading("c", 0, 0.5, None), None]
    joules = [figures[0].joules for figures in by_node(list(enumerate(heard))).values()]
    assert joules == pytest.approx([300, 262.5, 37.5, 40, None, None])
