"""Energy in whole runs: with nothing to go by, with a sensor, and on a fleet."""

import hashlib
import json
from pathlib import Path

import pytest
import torch
from flwr.app import ConfigRecord
from helpers import TINY, all_in, as_pairs, checkpoint, metrics, summary, tiny, train, write_tree
from torch.utils.flop_counter import FlopCounterMode

from fade_flower.app.cli import profiling
from fade_flower.app.run_model.experiment import RunExperiment
from fade_flower.core.models.architecture import assemble
from fade_flower.errors import FadeError
from fade_flower.federation.settings.fleet_file import Kind, read_fleet
from fade_flower.methods.energy import sensors
from fade_flower.methods.energy.clock import simulate
from fade_flower.methods.energy.model import Demand, Effort
from fade_flower.methods.energy.totals import Totals

FLEET = """
[kinds.quick]
like = "orin-nano"
clients = [0, 1]
gflops = 10

[kinds.slow]
gflops = 0.1
watts = 10
idle-watts = 2
memory = "3-modules"
down-mbps = 8
up-mbps = 8

[server]
gflops = 1
watts = 100
idle-watts = 50
"""


class Counter(sensors.Sensor):
    """Any window holds 60 J."""

    name, least_seconds = "RAPL", 0

    def increments(self):
        yield 0
        yield 60
        while True:
            yield 0


@pytest.fixture
def sensor(monkeypatch):
    return lambda: monkeypatch.setattr(sensors, "sensor_for", lambda device: Counter())


@pytest.fixture
def unmoved(script):
    return script(lambda call, name, tensor: tensor)


def on_fleet(text=FLEET, **more):
    Path("fleet.toml").write_text(text)
    return all_in(4, fleet_file="fleet.toml", budgets="full", **more)


def energies(run):
    return [json.loads(line)["energy"] for line in (run / "metrics.jsonl").read_text().splitlines()]


def test_with_nothing_to_go_by_only_the_network_is_counted(unmoved):
    one, three = (summary(train(str(n), {"budgets": "full"}, nodes=n))["energy"] for n in (1, 3))
    size = sum(tensor.nbytes for tensor in unmoved[min(unmoved)].start.values())
    for energy in (one, three):
        assert energy["bytes_up"] == energy["bytes_down"] == 2 * 4 * size
        joules = 8 * size * 8 * (15374.2 + 2725.2) * 1e-9
        assert energy["communication_joules"] == energy["total_joules"] == pytest.approx(joules)
        assert energy["cost"] == pytest.approx(joules / 3.6e6 * 0.29)
        assert energy["co2e_grams"] == pytest.approx(joules / 3.6e6 * 252)
        assert energy["computing_joules"] is energy["idle_joules"] is None
        assert (energy["sources"]["computing"], energy["complete"]) == (["not measured"], False)


def test_a_run_that_fails_has_its_energy_too(script):
    script(lambda call, name, tensor: tensor / (call.job.server_round == 1))
    with pytest.raises(FadeError, match="Every client failed in round 2"):
        train("run")
    assert summary("run")["energy"]["bytes_up"] == metrics("run")[0]["bytes_up"]


def test_simulated_clients_share_their_nodes_reading_by_their_work(unmoved, sensor):
    sensor()
    run = train("run", all_in(4, budgets="full", local_steps="1..9"), nodes=1)
    steps, [first, last] = metrics(run)[0]["local_steps"], energies(run)
    assert len(set(steps)) > 1
    shares = [entry["computing_joules"] for entry in first["clients"]]
    assert shares == pytest.approx([60 * count / sum(steps) for count in steps])
    assert last["validation"]["validation_joules"] == pytest.approx(60)
    assert summary(run)["energy"]["sources"]["computing"] == ["measured (RAPL)"]


def test_a_device_is_measured_or_else_modelled_and_only_advised(unmoved, sensor, log):
    def through(app, message, context):
        reply = app(message, context)
        if context.node_config["partition-id"] == 2:
            reply.content["energy"] = ConfigRecord({"json": '{"joules": -1}'})
        return reply

    sensor()
    devices = [{"partition-id": number} for number in range(4)]
    run = train("run", on_fleet(allocation="shared"), nodes=devices, through=through)
    sources = [entry["computing_source"] for entry in energies(run)[0]["clients"]]
    assert sources == ["measured (RAPL)"] * 2 + ["modelled", "measured (RAPL)"]
    assert summary(run)["energy"]["simulated_seconds"] is None
    assert "steps  advice: 568 MHz, transmit at 1 W" in log.text  # 625 (15 / 20)^(1/3).


def test_a_validation_without_an_attack_costs_one_pass():
    experiment = RunExperiment(tiny({"epsilon": 0}))
    model = assemble(experiment.architecture.layers, experiment.start_tensors()).eval()
    with FlopCounterMode(display=False) as counter:
        model(torch.rand(1, 1, 28, 28))
    assert experiment.evaluation_flops(20) == counter.get_total_flops()


def test_a_round_on_a_fleet_by_hand(unmoved, sensor):
    sensor()  # It says nothing of the fleet's devices.
    text = FLEET.replace("[0, 1]", "[0, 1, 2]")
    run = train("run", on_fleet(text, num_server_rounds=1))
    [line], [energy] = metrics(run), energies(run)
    quick, *_, slow = energy["clients"]
    assert line["budget_bytes"][3] < line["budget_bytes"][0]
    whole = quick["computing_joules"] / 15 * 10e9
    computing = (line["flops"] - 3 * whole) / 0.1e9
    moving = (slow["bytes_down"] + slow["bytes_up"]) / 1e6
    assert energy["simulated_seconds"] == pytest.approx(computing + moving, rel=1e-5)
    assert slow["computing_joules"] == pytest.approx(10 * computing, rel=1e-5)
    assert slow["idle_joules"] == pytest.approx(2 * moving, rel=1e-5)
    assert quick["idle_joules"] == pytest.approx(5 * (computing + moving - whole / 10e9), rel=1e-5)
    assert quick["radio_joules"] == pytest.approx(8 * quick["bytes_up"] / 20e6)
    validation = energy["validation"]
    assert validation["validation_joules"] == pytest.approx(100 * validation["simulated_seconds"])
    total = summary(run)["energy"]
    assert total["complete"]
    assert total["simulated_seconds"] == pytest.approx(
        computing + moving + validation["simulated_seconds"], rel=1e-5
    )


def test_allocated_steps_are_taken_and_a_resume_changes_nothing(unmoved):
    given = on_fleet(allocation="per-device", local_steps=4, schedule_rounds=2)
    whole = train("whole", given)
    steps = [unmoved[1, client].steps for client in range(4)]
    assert metrics(whole)[0]["local_steps"] == steps
    assert min(steps[:2]) > max(steps[2:])
    assert tiny(given).aggregation == "fednova"
    train("parts", given | {"num-server-rounds": 1})
    parts = train("parts", given | {"resume": True})
    assert [e["clients"] for e in energies(parts)] == [e["clients"] for e in energies(whole)]
    for key in ("computing_joules", "idle_joules", "bytes_up"):
        assert summary(parts)["energy"][key] == summary(whole)["energy"][key]
    with pytest.raises(FadeError, match="fleet-file: it has changed"):
        train("parts", on_fleet(FLEET.replace("= 10", "= 11")) | given | {"resume": True})


def test_a_late_client_is_left_out_but_has_spent_its_energy(unmoved):
    [energy, _] = energies(run := train("run", on_fleet(round_deadline=0.3)))
    assert (metrics(run)[0]["clients"], metrics(run)[0]["failed_clients"]) == ([0, 1], [2, 3])
    assert energy["simulated_seconds"] == pytest.approx(0.3)
    assert energy["clients"][3]["computing_joules"] > 0
    assert {client for _, client in unmoved} == {0, 1}


def test_stragglers_and_dropouts_come_at_their_rates():
    keys = {"gflops": 1, "down-mbps": 1, "up-mbps": 1, "dropout": 0.1, "straggle": 0.3}
    effort = Effort(Kind.model_validate(keys), Demand(10**9, 0, 0), steps=1)
    seconds, turns = simulate(dict.fromkeys(range(2000), effort), 1, tiny({"round-deadline": 2}))
    fates = [turn.fate for turn in turns.values()]
    assert seconds == pytest.approx(2)
    assert fates.count("dropped") == pytest.approx(200, abs=45)
    assert fates.count("late") == pytest.approx(0.9 * 0.3 * 2000, abs=65)
    doomed = Effort(Kind.model_validate(keys | {"dropout": 1}), effort.demand, steps=1)
    seconds, turns = simulate(dict.fromkeys(range(4), doomed), 1, tiny({"min-replies": 3}))
    assert sorted(turn.fate for turn in turns.values()) == ["dropped", *["trained"] * 3]
    assert 60 < seconds < 63


@pytest.mark.parametrize(("beside", "seconds"), [(False, 3 * (2 + 3)), (True, 2 + 3 + 3 + 3)])
def test_a_validation_beside_a_round_adds_only_what_outlasts_it(beside, seconds):
    totals, validation = Totals(), {"seconds": 0, "simulated_seconds": 3, "beside": beside}
    for _ in range(3):
        totals.add({"energy": {"clients": [], "simulated_seconds": 2, "validation": validation}})
    assert totals.simulated_seconds == seconds


@pytest.mark.slow
def test_validating_beside_gives_the_same_run():
    given = {"evaluate-every": 1, "evaluate-samples": 20}
    after, beside = train("after", given), train("beside", given | {"evaluate-beside": True})
    assert (metrics(beside), checkpoint(beside)) == (metrics(after), checkpoint(after))


def test_plan_shows_the_allocation_and_refuses_what_cannot_be_met(fade):
    given = as_pairs(TINY | on_fleet(allocation="per-device"))
    rows = json.loads(fade("plan", "--json", *given)[1])["allocation"]
    assert [row["kind"] for row in rows] == ["quick", "slow", "slow", "slow"]
    assert "Allocation (per-device)" in fade("plan", *given)[1]
    error, _ = fade("run", *given, "--set", "energy-cap=0.01", "--out", "run")
    assert "energy-cap: client 0 (quick, on conv1..fc2) needs" in error
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("gflops = 0.1", "glfops = 0.1", "kinds.slow.glfops: no such key. Did you mean 'gflops'"),
        ("up-mbps = 8", "", "kinds.slow.up-mbps: it is missing"),
        ("orin-nano", "orin-nanno", "Did you mean 'orin-nano'"),
        ("watts = 10\n", "watts = 1\n", "watts must be more than idle-watts"),
        ("gflops = 0.1", "gflops = 0.1\nshare = '90%'", "add up to 90%"),
        ("gflops = 0.1", "gflops = 0.1\nclients = [1]", "client 1 is both 'quick' and 'slow'"),
        ("gflops = 0.1", "gflops = 0.1\nclients = [2]", "client 3 has no kind"),
        ("[0, 1]", "[4]", "client 4, which is not below num-clients"),
    ],
)
def test_a_wrong_fleet_file_is_refused(old, new, message):
    with pytest.raises(FadeError, match=message):
        train("run", on_fleet(FLEET.replace(old, new)))
    assert not Path("run").exists()


def test_the_doctors_profile_is_a_fleet_file(fade, monkeypatch):
    monkeypatch.setattr(profiling, "SECONDS_AT_WORK", 0)
    command = "doctor", "--profile", "mine.toml", "--memory-budget", "50MiB", *as_pairs(TINY)
    assert not fade(*command)[0]
    [kind] = read_fleet("mine.toml").kinds.values()
    assert (str(kind.memory), kind.watts) == ("50MiB", None)
    assert "never overwritten" in fade(*command)[0]
    energy = summary(train("run", {"fleet-file": "mine.toml"}))["energy"]
    assert energy["simulated_seconds"] > 0
    assert energy["computing_joules"] is None


def test_the_model_card_is_a_record_and_keeps_names_as_text(unmoved):
    images = write_tree("images", classes=("<b>x", "[y](z)"), count=20)
    given = all_in(2, dataset="folder", data_dir=images, budgets="full", num_server_rounds=3)
    card = ((run := train("run", given)) / "model-card.md").read_text()
    assert hashlib.sha256((run / "model.safetensors").read_bytes()).hexdigest() in card
    assert "| 1 | conv1..fc2: 1-3 | over " in card
    assert f"robust accuracy {summary(run)['robust_accuracy']:.1%}" in card
    assert "<b>" not in card
    assert "[y](z)" not in card
