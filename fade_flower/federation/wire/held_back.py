"""The reply of a device that declines work, since it would pass its `daily-writes`."""

from flwr.app import ConfigRecord, RecordDict

HELD_BACK = "held-back"
DAY, LONGEST_WAIT = 86_400, 90_000


def held_back(seconds: float) -> RecordDict:
    return RecordDict({HELD_BACK: ConfigRecord({"seconds": float(seconds)})})


def seconds_held_back(reply: RecordDict) -> float:
    """Return how long the device asks to be left alone, or 0 if it does not."""
    if HELD_BACK not in reply:
        return 0
    seconds = reply.config_records.get(HELD_BACK, ConfigRecord()).get("seconds")
    return seconds if isinstance(seconds, float) and 0 < seconds < LONGEST_WAIT else LONGEST_WAIT
