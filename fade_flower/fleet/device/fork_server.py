"""A process that imports one bundle's ClientApp, and torch with it, and forks for each message.

    python -m fade_flower.fleet.device.fork_server FOLDER APP MODEL SOCKET

So no message pays for the imports, and all that a job took is given back when its process ends.
Nothing here may use the GPU or start a thread, since neither survives a fork.
"""

import gc
import json
import logging
import os
import signal
import sys
import traceback
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path

from flwr.app import Context, Error, Message
from flwr.clientapp import ClientApp

from fade_flower.federation.internals import node as flower
from fade_flower.federation.wire.error_codes import ErrorCode
from fade_flower.fleet.device.link import Address, Link, Lost, RunEnded
from fade_flower.fleet.device.logs import log_with_times
from fade_flower.fleet.processes import ending_with_parent

log = logging.getLogger("fade_flower.job")

# What a job tells `fade join`, in the first byte of a frame. Its context follows the first word,
# and a reason the last.
ANSWERING, DONE, LOST = b"A", b"D", b"L"


def serve(folder: str, name: str, model: str, parent: Connection) -> None:
    """Serve messages until a job dies, since it may have left half a frame in the socket."""
    app = _loaded(folder, name, model)
    gc.freeze()  # A collection would write to every object, and so copy the pages that are shared.
    with suppress(EOFError):
        while True:
            order = [parent.recv_bytes() for _ in range(3)]
            if not (child := os.fork()):
                _serve_and_end(app, order, parent)
            if os.waitpid(child, 0)[1]:
                return


def _loaded(folder: str, name: str, model: str) -> ClientApp | Exception:
    # The bundle's copy of this package is to take the place of the installed one.
    for module in [each for each in sys.modules if each.partition(".")[0] == "fade_flower"]:
        del sys.modules[module]
    try:
        app: ClientApp = flower.load_app(name, ImportError, folder)
    except Exception as error:
        log.error("%s", traceback.format_exc())
        return error
    with suppress(Exception):  # The job says what is wrong with the model.
        import_module("fade_flower.fleet.device.imports").import_library(model)
    return app


def _serve_and_end(app: ClientApp | Exception, order: list[bytes], parent: Connection) -> None:
    status = 1
    try:
        if bind := ending_with_parent():
            bind()
        with suppress(OSError):  # If memory runs out, the kernel is to end the job, and no other.
            Path("/proc/self/oom_score_adj").write_text("1000")
        parent.send_bytes(_answer(app, order, parent))
        status = 0
    except BaseException:
        log.error("%s", traceback.format_exc())
    finally:
        sys.stdout.flush()
        os._exit(status)


def _answer(app: ClientApp | Exception, order: list[bytes], parent: Connection) -> bytes:
    listed = flower.PullMessagesResponse.FromString(order.pop())
    context = flower.context_from_proto(flower.ContextProto.FromString(order.pop()))
    link, identity = Link(Address(*json.loads(order.pop())), context.node_id), flower.TaskIdentity
    # No new Message can be made without these.
    identity.task_id, identity.run_id, identity.node_id = 0, context.run_id, context.node_id
    try:
        reply = _reply(app, link.download(listed), context)
        parent.send_bytes(ANSWERING + flower.context_to_proto(context).SerializeToString())
        link.upload(reply)
    except Lost as reason:
        return LOST + str(reason).encode()
    except RunEnded:
        pass
    return DONE


def _reply(app: ClientApp | Exception, message: Message, context: Context) -> Message:
    if isinstance(app, Exception):
        reason = f"it cannot load the code: {app!r}"
        return Message(Error(ErrorCode.LOAD_CLIENT_APP_EXCEPTION, reason), reply_to=message)
    try:
        return app(message, context)
    except Exception as error:
        is_ours = type(error).__name__ == "FadeError"  # Its class is the bundle's.
        log.error("%s", error if is_ours else traceback.format_exc())
        has_floor = "least-group" in context.node_config
        reason = reason_for(error, is_ours=is_ours, has_floor=has_floor)
        return Message(Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, reason), reply_to=message)


def reason_for(error: Exception, *, is_ours: bool, has_floor: bool) -> str:
    """Return what the server is told. A crafted model can make torch's errors quote the data."""
    if is_ours:
        return str(error)
    name = type(error).__name__
    return f"{name} (the device's log has the rest)" if has_floor else f"{name}: {error}"


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # `fade join` gets a Ctrl-C too, and ends this.
    log_with_times()
    serve(sys.argv[1], sys.argv[2], sys.argv[3], Connection(int(sys.argv[4])))
