"""The guardian's own life."""

from __future__ import annotations

import contextlib
import json
import os
import select
import shutil
import signal
import subprocess
import time
from typing import Any

from .output import Output, report
from .shm import SharedMemory
from .tree import become_subreaper, descendants, die_with_parent

_GRACE = 10.0
_STOP_COMMAND_TIMEOUT = 30.0
_LOOK_INTERVAL = 2.0


class Guardian:
    def __init__(self, launch: dict[str, Any]) -> None:
        self._launch = launch
        self._status: int | None = None
        self._signals, wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
        for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, lambda *_: None)

        self._shm = SharedMemory()
        secrets = [launch["key"], launch["env"].get("HF_TOKEN", "")]
        source, self._sink = os.pipe()
        self._output = Output(source, launch["log"], launch["max_log_size"], secrets)
        self._engine = self._spawn(launch["command"])

    def run(self) -> None:
        report(pid=self._engine.pid)
        self._output.start()
        self._watch()
        self._shm.look(descendants, thoroughly=True)
        self._kill_descendants()
        self._run_stop_command()
        self._kill_descendants()
        self._shm.remove()
        shutil.rmtree(self._launch["temp_dir"], ignore_errors=True)
        os.close(self._sink)
        self._output.join(timeout=2)
        report(status=-signal.SIGKILL if self._status is None else self._status)

    def _spawn(self, command: list[str]) -> subprocess.Popen[bytes]:
        def prepare() -> None:
            die_with_parent()
            if self._launch["cpus"]:
                with contextlib.suppress(OSError):  # the allowed set may have shrunk since
                    os.sched_setaffinity(0, self._launch["cpus"])

        return subprocess.Popen(
            command,
            env=self._launch["env"],
            cwd=self._launch["cwd"],
            stdin=subprocess.DEVNULL,
            stdout=self._sink,
            stderr=self._sink,
            start_new_session=True,  # an engine that signals its own group must miss us
            preexec_fn=prepare,
        )

    def _watch(self) -> None:
        """Return when the engine has exited, or must be killed."""
        deadline = float("inf")
        while self._status is None and time.monotonic() < deadline:
            readable, _, _ = select.select([0, self._signals], [], [], _LOOK_INTERVAL)
            orders = os.read(0, 4096) if 0 in readable else None
            if orders == b"":
                return
            self._shm.look(descendants, thoroughly=bool(orders))
            if orders and b"stop" in orders:
                deadline = min(deadline, time.monotonic() + _GRACE)
                os.kill(self._engine.pid, signal.SIGTERM)
                self._run_stop_command()
            if self._signals in readable:
                # A service manager signals every process at once. The gateway says when to stop.
                os.read(self._signals, 4096)
            self._reap()

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == self._engine.pid:
                    self._status = self._engine.returncode = os.waitstatus_to_exitcode(ended[1])

    def _kill_descendants(self) -> None:
        # A process stuck in the driver can't die yet, but with SIGKILL pending it can't fork.
        deadline = time.monotonic() + _GRACE
        while (pids := descendants()) and time.monotonic() < deadline:
            for pid in pids:
                with contextlib.suppress(OSError):
                    os.kill(pid, signal.SIGKILL)
            time.sleep(0.01)
            self._reap()

    def _run_stop_command(self) -> None:
        if command := self._launch.pop("stop_command", None):
            try:
                self._spawn(command).wait(_STOP_COMMAND_TIMEOUT)
            except (OSError, subprocess.TimeoutExpired) as error:
                os.write(self._sink, f"dprouter: stop_command failed: {error}\n".encode())


def main() -> None:
    # Unbuffered, so that a stop that follows at once is left for `select` to see.
    with open(0, "rb", buffering=0, closefd=False) as stdin:
        order = stdin.readline()
    if not order.endswith(b"\n"):
        return
    become_subreaper()
    try:
        guardian = Guardian(json.loads(order))
    except (OSError, ValueError) as error:
        report(launch_error=str(error), status=127)
    else:
        guardian.run()


if __name__ == "__main__":
    main()
    os._exit(0)
