"""Which of a device's calls are tried again. Real links are in `test_owners.py`."""

from itertools import count
from types import SimpleNamespace

import httpx
import pytest

from fade_flower.federation.internals.node import ObjectPullError, ObjectUnavailableError
from fade_flower.fleet.device import link
from fade_flower.fleet.device.link import Lost, RunEnded


def status(code):
    return httpx.HTTPStatusError("", request=None, response=httpx.Response(code))


def outcome(monkeypatch, errors, **how):
    """Each try takes 10 seconds, and fails until the errors are used up."""
    clock = SimpleNamespace(monotonic=count(step=10).__next__, sleep=lambda _: None)
    monkeypatch.setattr(link, "time", clock)

    def call():
        if errors:
            raise errors.pop()
        return "answered"

    try:
        return link.patiently(call, **how)
    except (Lost, RunEnded) as error:
        return type(error)


@pytest.mark.parametrize(
    ("error", "if_repeatable", "otherwise"),
    [
        (httpx.ConnectError(""), "answered", "answered"),
        (httpx.ReadError(""), "answered", Lost),  # The server may have handed a message out.
        (httpx.ReadTimeout(""), "answered", Lost),
        (status(502), "answered", Lost),
        (status(401), Lost, Lost),
        (status(403), RunEnded, Lost),
        (ObjectPullError("", ""), Lost, Lost),
    ],
)
def test_a_call_is_repeated_unless_that_could_lose_a_message(
    monkeypatch, error, if_repeatable, otherwise
):
    assert outcome(monkeypatch, [error] * 3) == if_repeatable
    assert outcome(monkeypatch, [error] * 3, is_repeatable=False) == otherwise


def test_a_silent_server_is_given_up_after_a_minute_but_not_a_slow_one(monkeypatch):
    assert outcome(monkeypatch, [httpx.ConnectError("")] * 7) == Lost
    assert outcome(monkeypatch, [ObjectUnavailableError("")] * 100) == "answered"
