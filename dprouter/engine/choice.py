"""Which engine an entry gets, and where its program is."""

from __future__ import annotations

import os
import re
import shutil
import sys
from pathlib import Path

from dprouter.config import ModelEntry
from dprouter.engine.profile import Profile, load_profile, shipped_profiles


def find_program(name: str, entry: ModelEntry) -> str | None:
    """Look on the PATH, then beside dprouter, whose virtualenv need not be activated."""
    path = entry.env.get("PATH", os.environ.get("PATH", os.defpath))
    found = shutil.which(name, path=os.pathsep.join([path, str(Path(sys.executable).parent)]))
    return found and os.path.abspath(found)


def profile_for(entry: ModelEntry, *, on_gpu: bool) -> Profile:
    if entry.engine != "auto":
        return load_profile(entry.engine)
    profiles = shipped_profiles().values()
    if entry.command or entry.is_remote:
        program = Path(entry.command[0]).name if entry.command else None
        return next((p for p in profiles if p.program == program), Profile.generic())
    for profile in profiles:
        if entry.executable and Path(entry.executable).name == profile.program:
            return profile

    is_gguf = re.search(r"\.gguf$|[-_]gguf(:|$)", entry.model or "", re.IGNORECASE)
    weights, device = "gguf" if is_gguf else "safetensors", "gpu" if on_gpu else "cpu"
    fitting = [p for p in profiles if p.weights == weights and device in p.rank]
    return min(fitting, key=lambda p: (not find_program(p.program, entry), p.rank[device]))
