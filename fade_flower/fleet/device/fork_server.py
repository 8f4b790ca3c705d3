"""Imports one bundle's ClientApp, and torch with it, and then forks for each message.

    python -m fade_flower.fleet.device.fork_server FOLDER APP MODEL SOCKET

So no message pays for the imports, and all that a job took is given back when its process ends.
Nothing here may use the GPU or start a thread, since neither survives a fork.
"""

import gc
import json
import os
import sys
import traceback
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import Connection

from flwr.app import Message
from flwr.clientapp import ClientApp

from fade_flower.escapes import escaped
from fade_flower.federation.internals.tasks import load_app
from fade_flower.federation.wire.error_codes import ErrorCode
from fade_flower.fleet.device.tasks import Task
from fade_flower.fleet.processes import ending_with_parent

FRAMES = 4
ANSWERING = b"answering"


def serve(folder: str, name: str, model: str, parent: Connection) -> None:
    """Tell the parent when each task's process begins to answer, and then its exit code."""
    app = _loaded(folder, name, model)
    gc.freeze()  # A collection would write to every object, and so copy the pages that are shared.
    with suppress(EOFError, KeyboardInterrupt):
        while True:
            own_config = json.loads(parent.recv_bytes())
            task = Task.from_frames(*(parent.recv_bytes() for _ in range(FRAMES)))
            if not (child := os.fork()):
                _serve_and_end(app, task, own_config, parent)
            parent.send_bytes(b"%d" % os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))


def _loaded(folder: str, name: str, model: str) -> ClientApp | Exception:
    # The bundle's copy of this package is to take the place of the installed one.
    for module in [each for each in sys.modules if each.partition(".")[0] == "fade_flower"]:
        del sys.modules[module]
    try:
        app: ClientApp = load_app(name, ImportError, folder)
    except Exception as error:
        traceback.print_exc()
        return error
    with suppress(Exception):  # The job says what is wrong with the model.
        import_module("fade_flower.fleet.device.imports").import_library(model)
    return app


def _serve_and_end(
    app: ClientApp | Exception, task: Task, own_config: dict[str, str], parent: Connection
) -> None:
    status = 1
    try:
        if bind := ending_with_parent():
            bind()
        reply = _reply(app, task, own_config)
        parent.send_bytes(ANSWERING)
        task.answer(reply)
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        os._exit(status)


def _reply(app: ClientApp | Exception, task: Task, own_config: dict[str, str]) -> Message:
    if isinstance(app, Exception):
        reason = f"it cannot load the code: {app!r}"
        return task.failure(ErrorCode.LOAD_CLIENT_APP_EXCEPTION, reason)
    task.context.node_config.update(own_config)
    try:
        return app(task.message(), task.context)
    except Exception as error:
        is_ours = type(error).__name__ == "FadeError"  # Its class is the bundle's.
        print(escaped(f"Error: {error}" if is_ours else traceback.format_exc()), flush=True)
        has_floor = "least-group" in task.context.node_config
        reason = reason_for(error, is_ours=is_ours, has_floor=has_floor)
        return task.failure(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, reason)


def reason_for(error: Exception, *, is_ours: bool, has_floor: bool) -> str:
    """What the server is told. A crafted model can make torch's errors quote the device's data."""
    if is_ours:
        return str(error)
    name = type(error).__name__
    return f"{name} (the device's log has the rest)" if has_floor else f"{name}: {error}"


if __name__ == "__main__":
    serve(sys.argv[1], sys.argv[2], sys.argv[3], Connection(int(sys.argv[4])))
