"""Names the cause of a failure from an engine's log and the way it ended.

In order: the first cause that the log names; the kernel's word that memory ran out; the first
symptom in the log; the signal; a warning that the engine survived; an unrecognised exception.
"""

from __future__ import annotations

import re
import signal
from collections.abc import Iterable, Sequence

from dprouter.diagnosis.catalog import entry_for, finding_for
from dprouter.diagnosis.clues import Signature, Weight, collect
from dprouter.diagnosis.finding import Finding
from dprouter.diagnosis.lines import Line

_CRASHES = (signal.SIGSEGV, signal.SIGABRT, signal.SIGILL, signal.SIGFPE, signal.SIGTRAP)
_CAUSE_OF_STATUS = {
    -signal.SIGKILL: "killed",
    -signal.SIGBUS: "shm-too-small",
    **{-crash: "engine-crash" for crash in _CRASHES},
    127: "engine-missing",  # a shell's "command not found"
}

_SIZE = re.compile(rb"(?:to\s+allocate|allocating)\s+([\d.]{1,20})\s*([KMGT]i?B|bytes)", re.I)
_DEVICE = re.compile(rb"\b(?:GPU\s|cuda:|CUDA|[Dd]evice:?\s)(\d{1,2})\b(?![.:]\d)")
# Under pipeline or data parallelism, a tensor-parallel rank is not a device's number.
_RANK = re.compile(rb"(?:\[rank|\brank=|(?<![PD]P\d[_ ])TP)(\d{1,2})\b")


def explain(
    chunks: Iterable[bytes],
    *,
    status: int | None = None,
    gpus: Sequence[int | str] = (),
    oom_killed: bool = False,
) -> Finding:
    """Explain a log.

    `status` is the exit status, negative for a signal; with one, the log is taken to be of a single
    run. `gpus` are the physical GPUs in the process's order. `oom_killed` says that the kernel
    killed something for memory meanwhile.
    """
    clues = collect(chunks)
    if status is not None and 128 < status < 128 + signal.NSIG:
        status = 128 - status  # a shell's way to report a signal
    # Were this not checked, a request that the engine refused could get its replica given up.
    past_start = clues.came_up and status is not None

    def first(weight: Weight) -> Finding | None:
        for signature, line in clues.first.items():
            stale = past_start and (entry_for(signature.cause).at_start or weight is Weight.WARNS)
            if signature.weight is weight and not stale:
                return _describe(signature.cause, line, gpus)
        return None

    said = first(Weight.SAYS)
    if oom_killed and (not said or status == -signal.SIGKILL):
        return finding_for("host-out-of-memory", evidence="The cgroup's oom_kill counter rose.")
    if finding := said or first(Weight.SUGGESTS):
        return finding
    if status is not None and (cause := _CAUSE_OF_STATUS.get(status)):
        return finding_for(cause, evidence=f"The engine {_ending(status)}.")
    if finding := first(Weight.WARNS):
        return finding

    exception = clues.last_exception.excerpt() if clues.last_exception else ""
    if status is None:
        return finding_for("unknown", evidence=exception)
    if exception and status >= 0:
        return finding_for("engine-crash", f"The engine crashed and {_ending(status)}.", exception)
    message = f"The engine {_ending(status)}, and its log names no known cause."
    return finding_for("unknown", message, exception)


def fell_back_to_cpu(text: str) -> Finding | None:
    """Whether an engine that was given GPUs, and came up healthy, says that it runs without."""
    clues = collect([text.encode(errors="replace")])
    line = clues.first.get(Signature("cpu-fallback", Weight.WARNS))
    return finding_for("cpu-fallback", evidence=line.excerpt()) if line else None


def _describe(cause: str, line: Line, gpus: Sequence[int | str]) -> Finding:
    entry = entry_for(cause)
    message = entry.message
    if entry.on_gpu and (gpu := _which_gpu(line, gpus)):
        message = f"{message.removesuffix('.')}, on {gpu}."
    if cause.endswith("out-of-memory") and (size := _SIZE.search(_statement(line))):
        message += f" It asked for {size[1].decode()} {size[2].decode()}."
    return finding_for(cause, message, line.excerpt())


def _which_gpu(line: Line, gpus: Sequence[int | str]) -> str | None:
    """A process numbers the GPUs that it can see from 0, which misleads whoever chose others."""
    if device := _DEVICE.search(_statement(line)):
        index = int(device[1])
        if index < len(gpus):
            return f"physical GPU {gpus[index]} (the process's GPU {index})"
        return f"the process's GPU {index}, counting only those that it can see"
    if len(gpus) == 1:
        return f"physical GPU {gpus[0]}"
    ranks = _RANK.findall(line.before[-200:])
    if ranks and (rank := int(ranks[-1])) < len(gpus):
        return f"physical GPU {gpus[rank]} (rank {rank})"
    return None


def _statement(line: Line) -> bytes:
    return line.before[-60:] + line.words + line.after[:200]


def _ending(status: int) -> str:
    if status >= 0:
        return f"exited with code {status}"
    names = {known.value: known.name for known in signal.Signals}
    return f"was ended by {names.get(-status, f'signal {-status}')}"
