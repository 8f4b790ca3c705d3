"""What devices and the key holder do when the server does not follow the protocol."""

import json
import sys
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from flwr.app import RecordDict
from helpers import all_in, checkpoint, metrics, train

from fade_flower import FadeError
from fade_flower.federation.server import roster
from fade_flower.federation.wire.messages import HEADER
from fade_flower.fleet import kit
from fade_flower.fleet.certificates import read_credentials
from fade_flower.fleet.device.fork_server import reason_for
from fade_flower.methods.privacy import ckks, key_holder
from fade_flower.methods.privacy.credentials import KEY_HOLDER_VARIABLE
from fade_flower.methods.privacy.key_holder import KeyHolder, Opening, SimulatedKeyHolder
from fade_flower.methods.privacy.masks import Mask, key_pair, shared_secret
from fade_flower.methods.privacy.member import Secrets
from fade_flower.methods.privacy.protocol import SECURE, Group, Member, Parcels, Survivors

THREE = all_in(3, budgets="full", num_server_rounds=1)
MASKED = THREE | {"secure-aggregation": True}
OFF_PROTOCOL = pytest.raises(FadeError, match="does not follow the protocol")


@pytest.fixture
def keys():
    """Of five devices."""
    kit.create(Path("fleet").resolve(), ["localhost"], 1, devices=5)
    return [read_credentials(Path(f"fleet/device-{n}/device.key")) for n in range(5)]


def devices(*floors):
    return [
        {"partition-id": n, "least-group": floor, "credentials": f"fleet/device-{n}/device.key"}
        for n, floor in enumerate(floors)
    ]


def test_a_mask_is_the_stream_of_aes_under_the_whole_seed():
    words, mask = np.zeros(70_001, np.uint32), Mask(seed := bytes(range(32)), "terms")
    for piece in np.split(words, [3, 66_000]):
        mask.apply(piece)
    key = HKDF(hashes.SHA256(), 32, None, b"fade-flower mask terms").derive(seed)
    counters = b"".join(number.to_bytes(16, "big") for number in range(17_501))
    blocks = Cipher(algorithms.AES(key), modes.ECB()).encryptor().update(counters)
    assert words.tobytes() == blocks[: words.nbytes]


def test_a_plain_run_leaves_out_a_device_with_a_floor(keys, log):
    assert metrics(train("run", THREE, nodes=devices(0, 3, 0)))[0]["clients"] == [0, 2]
    assert "only in sums of 3 or more (least-group)" in log.text


def test_a_server_that_ignores_the_floor_gets_no_update(keys, monkeypatch):
    monkeypatch.setattr(roster, "_check_floor", lambda *_: None)
    with pytest.raises(FadeError, match="sends only masked or encrypted updates"):
        train("run", THREE, nodes=devices(3, 3, 3))


@pytest.mark.slow
def test_a_floor_that_is_kept_changes_nothing(keys):
    run = train("run", MASKED, nodes=devices(3, 0, 0))
    assert checkpoint(run) == checkpoint(train("without", MASKED, nodes=devices(0, 0, 0)))


def test_a_group_under_the_floor_is_refused(keys, monkeypatch):
    monkeypatch.setattr(roster, "_check_floor", lambda *_: None)
    monkeypatch.setattr(roster.Roster, "least_group", 3)
    with pytest.raises(FadeError, match="least-group is 4, but only 3"):
        train("run", MASKED, nodes=devices(4, 4, 4))


def test_under_a_floor_masks_cancel_only_for_the_same_work(keys):
    def idling(app, message, context):
        """The others are told to learn next to nothing, which would leave client 0's update."""
        if (
            HEADER in message.content
            and SECURE in message.content
            and context.node_config["partition-id"]
        ):
            header = dict(message.content[HEADER])
            assert header["json"].count('"learning_rate":0.25') == 1
            header["json"] = header["json"].replace('"learning_rate":0.25', '"learning_rate":1e-30')
            message.content = RecordDict({**message.content})
            message.content[HEADER].update(header)
        return app(message, context)

    with pytest.raises(FadeError, match="masks do not cancel"):
        train("run", MASKED, nodes=devices(3, 0, 0), through=idling)
    assert metrics(train("without", MASKED, nodes=devices(0, 0, 0), through=idling))[0]["clients"]


@pytest.mark.parametrize("others", ["made up", "of another fleet", "one twice"])
def test_members_must_be_different_devices_of_the_fleet(keys, others):
    kit.create(Path("other").resolve(), ["localhost"], 1, devices=3)
    foreign = [read_credentials(Path(f"other/device-{n}/device.key")) for n in (1, 2)]
    theirs = {"made up": [None] * 2, "of another fleet": foreign, "one twice": [keys[1]] * 2}
    own = Secrets.fresh(3, keys[0])
    group = Group(members=[own.own, *(Secrets.fresh(0, key).own for key in theirs[others])])
    with pytest.raises(FadeError, match="have proved that they are devices of this fleet"):
        own.shared_with(group, keys[0])


def test_a_proof_does_not_hold_for_other_keys(keys):
    member = Secrets.fresh(0, keys[1]).own
    assert member.author(keys[0]) == "client-1"
    assert member.model_copy(update={"mask_key": key_pair()[1]}).author(keys[0]) == ""


def shared(size):
    fresh = [Secrets.fresh(0, None) for _ in range(size)]
    group = Group(members=[each.own for each in fresh])
    return fresh, *zip(*(each.shared_with(group, None) for each in fresh), strict=True)


def test_a_member_masks_once_and_reveals_only_for_enough_survivors():
    _, secrets, boxes = shared(4)
    own = Parcels(items=[each.items[0] for each in boxes])
    first = secrets[0].holding(own)
    with OFF_PROTOCOL:
        first.holding(own)
    for places in ({0, 1}, {1, 2, 3}, {0, 1, 7}):
        with OFF_PROTOCOL:
            first.revealed(Survivors(places=places))
    shares = first.revealed(Survivors(places={0, 1, 3})).items
    assert [share == held.seed for share, held in zip(shares, first.held, strict=True)] == [
        *(True, True, False, True)
    ]


def test_members_who_saw_different_groups_do_not_mask():
    fresh, secrets, boxes = shared(3)
    other = Group(members=[fresh[0].own, fresh[1].own, Secrets.fresh(0, None).own])
    misled = fresh[1].shared_with(other, None)[1]
    with OFF_PROTOCOL:
        secrets[0].holding(Parcels(items=[each.items[0] for each in (boxes[0], misled, boxes[2])]))


@pytest.mark.parametrize(
    ("size", "floor", "needed"),
    [(3, 0, 3), (4, 0, 3), (5, 0, 3), (10, 0, 6), (4, 3, 3), (5, 3, 4), (10, 3, 6), (10, 6, 7)],
)
def test_the_threshold_is_over_half_and_rises_with_the_floor(size, floor, needed):
    members = [Member(mask_key=key_pair()[1], floor=floor)] * size
    assert Group(members=members).threshold == needed


class Clients:
    """Each has encrypted the vector [n + 1, -(n + 1)] for the holder."""

    def __init__(self, holder, keys, floor=0):
        self.holder, self.members, self.vectors = holder, [], []
        context = ckks.public_context(holder.offer.encryption_key)
        for number, key in enumerate(keys, 1):
            private, public = key_pair()
            member = Member(mask_key=public, floor=floor).signed(key)
            words = np.array([number, -number], np.int32).view(np.uint32)
            secret = shared_secret(private, holder.offer.mask_key)
            Mask(secret, ckks.mask_terms(member, "work")).apply(words)
            self.members.append(member)
            self.vectors += ckks.parsed(context, [*ckks.encrypted(context, [words])], 2)

    def opened(self, named, added=None):
        first, *others = (self.vectors[at] for at in added or named)
        group = Group(members=[self.members[at] for at in named])
        asked = Opening(group=group, works=["work"] * len(named), length=2)
        return self.holder.open(asked, [sum(others, first).serialize()]).view(np.int32).tolist()


def test_the_key_holder_opens_each_update_in_one_sum_of_three_or_more():
    clients = Clients(SimulatedKeyHolder(None), [None] * 7)
    with pytest.raises(ValueError, match="at least 3"):
        clients.opened([0, 1])
    with pytest.raises(FadeError, match="counts twice"):
        clients.opened([0, 0, 0])
    assert clients.opened([0, 1, 2, 3]) == [10, -10]
    for three in combinations(range(4), 3):
        with pytest.raises(FadeError, match="in a sum before"):
            clients.opened(three)
    # One update that is passed off as a sum stays masked. By chance it is small once in a million.
    assert max(map(abs, clients.opened([4, 5, 6], added=[4]))) > 2**21


def test_the_key_holder_keeps_a_floor_that_the_server_cannot_strip(keys):
    holder = KeyHolder(read_credentials(Path("fleet") / kit.KEY_HOLDER_KEY))
    with pytest.raises(FadeError, match="least-group is 3, but only 1"):
        Clients(holder, [keys[0], None, None], floor=3).opened([0, 1, 2])
    clients = Clients(holder, keys, floor=4)
    with pytest.raises(FadeError, match="least-group is 4, but only 3"):
        clients.opened([0, 1, 2])
    clients.members = [each.model_copy(update={"floor": 0}) for each in clients.members]
    with pytest.raises(FadeError, match="Only 0 of the group's 3"):
        clients.opened([0, 1, 2])


@pytest.mark.parametrize(
    ("signers", "proved"), [((None, None, None), 0), ((0, None, None), 1), ((0, 1, 1), 2)]
)
def test_without_a_floor_the_key_holder_still_opens_only_for_three_devices(keys, signers, proved):
    holder = KeyHolder(read_credentials(Path("fleet") / kit.KEY_HOLDER_KEY))
    clients = Clients(holder, [None if at is None else keys[at] for at in signers])
    for added in ([0], [0, 1, 2]):
        with pytest.raises(FadeError, match=f"Only {proved} of the group's 3 members have proved"):
            clients.opened([0, 1, 2], added)
    clients = Clients(holder, [*keys[:3], *keys[:3]])
    assert clients.opened([0, 1, 2]) == [6, -6]
    assert max(map(abs, clients.opened([3, 4, 5], added=[3]))) > 2**21


def test_a_key_holder_of_no_fleet_opens_nothing(keys):
    with pytest.raises(FadeError, match="Only 0"):
        Clients(KeyHolder(None), keys).opened([0, 1, 2])


def test_devices_get_no_key_holder_on_the_server(keys, monkeypatch, fade):
    monkeypatch.delenv(KEY_HOLDER_VARIABLE, raising=False)
    with pytest.raises(FadeError, match="devices need a key holder on another machine"):
        train("run", THREE | {"encryption": "ckks"}, nodes=devices(0, 0, 0))
    status, _ = fade("run", "--fleet", "fleet", "--set", "encryption=ckks")
    assert 'key-holder = "ssh HOST fade fleet hold-key FOLDER"' in status
    assert not Path("runs").exists()


@pytest.mark.slow
def test_a_device_encrypts_only_for_the_fleets_key_holder(keys, monkeypatch):
    monkeypatch.setenv(KEY_HOLDER_VARIABLE, json.dumps([sys.executable, "-m", key_holder.__name__]))
    with pytest.raises(FadeError, match="the key to encrypt for is not this fleet's"):
        train("run", THREE | {"encryption": "ckks"}, nodes=devices(0, 0, 0))


def test_the_key_holder_takes_no_member_whose_key_masking_may_have_revealed(keys):
    holder = KeyHolder(read_credentials(Path("fleet") / kit.KEY_HOLDER_KEY))
    clients = Clients(holder, keys, floor=3)
    clients.members[1] = Secrets.fresh(3, keys[1]).own
    with pytest.raises(FadeError, match="made for masking"):
        clients.opened([0, 1, 2])


def test_under_a_floor_an_error_does_not_quote_what_it_met(keys, monkeypatch):
    def failing(*arguments):
        raise IndexError("pixel 217")

    monkeypatch.setattr("fade_flower.core.training.local.Trainer.train", failing)
    with pytest.raises(FadeError, match="IndexError") as ending:
        train("run", THREE | {"secure-aggregation": True}, nodes=devices(3, 3, 3))
    told = reason_for(IndexError("pixel 217"), is_ours=False, has_floor=True)
    assert "217" not in str(ending.value) + told


def test_a_key_holder_that_cannot_be_started_is_named(monkeypatch):
    monkeypatch.setenv(KEY_HOLDER_VARIABLE, '["false"]')
    with pytest.raises(FadeError, match=r"does not answer\. Try its command: false"):
        train("run", THREE | {"encryption": "ckks"}, nodes=3)
