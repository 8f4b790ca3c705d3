"""The numbers in Flower's error replies. They travel, but Flower has no public names for them."""


class ErrorCode:
    UNKNOWN, LOAD_CLIENT_APP_EXCEPTION, CLIENT_APP_RAISED_EXCEPTION = 0, 1, 2
    MESSAGE_UNAVAILABLE, REPLY_MESSAGE_UNAVAILABLE, NODE_UNAVAILABLE = 3, 4, 5
    INVALID_FAB, CLIENT_APP_CRASHED = 7, 8
