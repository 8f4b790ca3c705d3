"""A SuperLink of our own on loopback, under the guard, and a run on it."""

import json
import os
import subprocess
import sys
import sysconfig
import tempfile
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import tomli_w

from fade_flower.app.launch.display import Display
from fade_flower.app.launch.guard import HOST, PLAN, free_port
from fade_flower.app.runs.folder import RunFolder
from fade_flower.core.file_names import legible
from fade_flower.core.files import write_whole
from fade_flower.errors import FadeError
from fade_flower.federation.progress import ERROR, TAG
from fade_flower.federation.settings import Settings
from fade_flower.fleet.proxies import proxy_variables

# Flower reports usage, looks for updates and installs packages unless it is told not to.
FLOWER_STAYS_LOCAL = {"FLWR_TELEMETRY_ENABLED": "0", "FLWR_DISABLE_UPDATE_CHECK": "1"}
LINES_SHOWN_ON_CRASH = 30


def temporary_root() -> str:
    """Return a folder for temporary files whose path is safe for Flower.

    Flower puts the app that lies below it on PYTHONPATH, and sends that path as UTF-8.
    """
    root = tempfile.gettempdir()
    return root if os.pathsep not in root and legible(root) == root else "/tmp"


def flowers_environment(home: Path) -> dict[str, str]:
    scripts = [sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath)]
    return {
        **FLOWER_STAYS_LOCAL,
        "FLWR_SUPEREXEC_TASK_POLL_INTERVAL": "0.25",
        **os.environ,
        **proxy_variables(os.environ),
        "FLWR_HOME": str(home),
        "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
        "PATH": os.pathsep.join(scripts),
        "PYTHONUNBUFFERED": "1",
        "PYTHONIOENCODING": "utf-8",
    }


@dataclass
class SuperLink:
    workspace: Path
    """The guard deletes it, also when this process is killed."""
    environment: Mapping[str, str]
    options: Sequence[str]
    authority: Path | None = None
    """Who signed its certificate. None: it has no TLS."""
    port: int = field(default_factory=free_port)

    @property
    def address(self) -> str:
        return f"{HOST}:{self.port}"

    def run(
        self, settings: Settings, display: Display, *, flags: Sequence[str], beside: list[list[str]]
    ) -> None:
        """Run the app that lies in the workspace. Raises FadeError unless the run finishes."""
        folder = RunFolder(settings.output_dir)
        error = self.run_app(settings, display, flags=flags, beside=beside)
        # `flwr run` exits with 0 whatever happened, so ask the folder.
        summary = {} if folder.is_empty() else folder.read_summary()
        is_done = summary.get("rounds") == settings.num_server_rounds or "stopped_early" in summary
        if summary.get("status") != "finished" or not is_done:
            raise FadeError(error)

    def run_app(
        self, settings: Settings, display: Display, *, flags: Sequence[str], beside: list[list[str]]
    ) -> str:
        """Run the app, and return why it ended, in case that is wrong."""
        config = self.workspace / "run.toml"
        write_whole(config, tomli_w.dumps(settings.written()).encode())
        run = ["flwr", "run", str(self.workspace / "app"), "--stream", "--run-config", str(config)]
        return self.serve(display, beside=[*beside, [*run, *flags]])

    def serve(self, display: Display, *, beside: list[list[str]]) -> str:
        """Serve until the SuperLink or a command beside it ends, and return why, in case that is
        wrong.
        """
        self._write_plan(beside)
        flowers_lines, errors = deque[str](maxlen=LINES_SHOWN_ON_CRASH), list[str]()
        with subprocess.Popen(
            [sys.executable, "-P", "-m", "fade_flower.app.launch.guard", str(self.workspace)],
            env=self.environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            start_new_session=True,
        ) as guard:
            assert guard.stdin is not None
            assert guard.stdout is not None
            try:
                for line in guard.stdout:
                    if not line.startswith(TAG):
                        flowers_lines.append(line)
                    elif (text := line.removeprefix(TAG).rstrip()).startswith(ERROR) or errors:
                        errors.append(text.removeprefix(ERROR))
                    else:
                        display.show(text)
            finally:
                guard.stdin.close()
                guard.wait()
        crash = "The run stopped unexpectedly. Flower's last lines:\n" + "".join(flowers_lines)
        return "\n".join(errors) or crash.rstrip()

    def _write_plan(self, beside: list[list[str]]) -> None:
        authority = str(self.authority)
        trust = {"root-certificates": authority} if self.authority else {"insecure": True}
        (home := Path(self.environment["FLWR_HOME"])).mkdir(parents=True, exist_ok=True)
        connections = {"default": "own", "own": {"address": self.address, **trust}}
        write_whole(home / "config.toml", tomli_w.dumps({"superlink": connections}).encode())
        # Left to itself, the SuperLink would start its SuperExec in another process group.
        link = ["flower-superlink", "--isolation", "process", "--host", HOST]
        link += ["--port", str(self.port), *self.options]
        executor = ["flower-superexec", "--runtime-api-address", self.address]
        executor += ["--root-certificates", authority] if self.authority else ["--insecure"]
        plan = {"port": self.port, "commands": [link, executor, *beside]}
        write_whole(self.workspace / PLAN, json.dumps(plan).encode())
