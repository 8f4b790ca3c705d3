"""The numbers in Flower's error replies. They travel, but Flower has no public names for them."""

from flwr.app import Message


class ErrorCode:
    UNKNOWN, LOAD_CLIENT_APP_EXCEPTION, CLIENT_APP_RAISED_EXCEPTION = 0, 1, 2
    MESSAGE_UNAVAILABLE, REPLY_MESSAGE_UNAVAILABLE, NODE_UNAVAILABLE = 3, 4, 5
    INVALID_FAB, CLIENT_APP_CRASHED = 7, 8


class ApiErrorCode:
    FLEET_INVALID_HEARTBEAT_INTERVAL, FLEET_NODE_ACTIVATION_FAILED = 2003, 2004


def was_killed(reply: Message | None) -> bool:
    """Return whether a job was ended from outside, which is all that a lack of memory shows."""
    return bool(reply and reply.has_error() and reply.error.code == ErrorCode.CLIENT_APP_CRASHED)
