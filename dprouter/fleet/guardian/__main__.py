"""Runs one engine, and makes sure that nothing it started outlives it or the gateway.

This is a program of its own, on the standard library alone. It is a subreaper, so a process that
double-forks or leaves its session is still its descendant. It also writes the engine's log, which
keeps a flood of output and a full disk away from the gateway.

stdin: a JSON line that says what to launch. A second line asks for a graceful stop, and the
       pipe's closing, which even SIGKILL of the gateway causes, for an immediate one.
stdout: JSON lines: `pid`, then `output` now and then, then `status` once the whole tree is gone.
"""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import select
import signal
import subprocess
import sys
import threading
import time
from typing import Any

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_GRACE = 10.0
_STOP_COMMAND_TIMEOUT = 30.0
_REPORT_INTERVAL = 0.1
_MAX_REPORT = 512 * 1024
_LOG_BACKUPS = 2

_prctl = ctypes.CDLL(None).prctl


def become_subreaper() -> None:
    _prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def descendants(root: int) -> list[int]:
    children: dict[int, list[int]] = {}
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{pid}/stat", "rb") as stat:
            parent = int(stat.read().rpartition(b")")[2].split()[1])
            children.setdefault(parent, []).append(int(pid))
    found = children.pop(root, [])
    for member in found:
        found += children.pop(member, [])
    return found


def _report(**message: Any) -> None:
    with contextlib.suppress(OSError):  # the gateway is gone, as its pipe will tell
        sys.stdout.buffer.write(json.dumps(message).encode() + b"\n")
        sys.stdout.buffer.flush()


class Output(threading.Thread):
    """Copies the engine's output to a rotated log, and keeps the newest of it for the gateway."""

    def __init__(self, source: int, path: str, max_size: int) -> None:
        super().__init__(daemon=True)
        self._source, self._path, self._max_size = source, path, max_size

    def run(self) -> None:
        unreported, next_report, is_open = bytearray(), 0.0, True
        while is_open:
            patience = max(next_report - time.monotonic(), 0) if unreported else None
            if select.select([self._source], [], [], patience)[0]:
                data = os.read(self._source, 65536)
                is_open = bool(data)
                unreported += data
                del unreported[:-_MAX_REPORT]
                with contextlib.suppress(OSError):  # a full disk must not stop the engine
                    self._append(data)
            if unreported and (time.monotonic() >= next_report or not is_open):
                _report(output=unreported.decode(errors="replace"))
                unreported, next_report = bytearray(), time.monotonic() + _REPORT_INTERVAL

    def _append(self, data: bytes) -> None:
        with open(self._path, "ab") as log:
            log.write(data)
            full = log.tell() >= self._max_size
        if full:
            names = [self._path, *(f"{self._path}.{n + 1}" for n in range(_LOG_BACKUPS))]
            for age in reversed(range(_LOG_BACKUPS)):
                with contextlib.suppress(FileNotFoundError):
                    os.replace(names[age], names[age + 1])
            open(self._path, "ab").close()


class Guardian:
    def __init__(self, launch: dict[str, Any]) -> None:
        self._launch = launch
        self._status: int | None = None
        self._signals, wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
        for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, lambda *_: None)

        source, self._sink = os.pipe()
        self._output = Output(source, launch["log"], launch["max_log_size"])
        self._engine = self._spawn(launch["command"])

    def run(self) -> None:
        _report(pid=self._engine.pid)
        self._output.start()
        self._watch()
        self._kill_descendants()
        self._run_stop_command()
        self._kill_descendants()
        os.close(self._sink)
        self._output.join(timeout=2)
        _report(status=-signal.SIGKILL if self._status is None else self._status)

    def _spawn(self, command: list[str]) -> subprocess.Popen[bytes]:
        def prepare() -> None:
            _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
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
            readable, _, _ = select.select([0, self._signals], [], [], 1)
            if 0 in readable:
                if not os.read(0, 4096):
                    return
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
        while (pids := descendants(os.getpid())) and time.monotonic() < deadline:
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
        _report(launch_error=str(error), status=127)
    else:
        guardian.run()


if __name__ == "__main__":
    main()
    os._exit(0)
