"""Being a container's first process."""

from __future__ import annotations

import os
import signal

_FORWARDED = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP}


def leave_an_init_behind() -> None:
    """As PID 1, fork. The child returns; the parent forwards signals and reaps every orphan."""
    if os.getpid() != 1:
        return
    waited_for = _FORWARDED | {signal.SIGCHLD}
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, waited_for)
    gateway = os.fork()
    if gateway == 0:
        os.setsid()  # or Ctrl-C would arrive twice, and twice means "stop at once"
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        return
    while True:
        number = signal.sigwait(waited_for)
        if number in _FORWARDED:
            os.kill(gateway, number)
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == gateway:
                code = os.waitstatus_to_exitcode(ended[1])
                os._exit(code if code >= 0 else 128 - code)
