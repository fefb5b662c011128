"""Runs one engine, and makes sure that nothing it started outlives it or the gateway.

This is a program of its own, on the standard library alone. It is a subreaper, so a process that
double-forks or leaves its session is still its descendant. It also writes the engine's log, which
keeps a flood of output and a full disk away from the gateway.

stdin: a JSON line that says what to launch. Then `stop` asks for a graceful stop, and any other
       line for a look at /dev/shm. The pipe's closing, which even SIGKILL of the gateway causes,
       kills the engine.
stdout: JSON lines: `pid`, then `output` now and then, then `status` once the whole tree is gone.
"""
