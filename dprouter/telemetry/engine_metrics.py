"""The engines' own metrics as one exposition, each sample with a `replica` label."""

from __future__ import annotations

import re
from collections.abc import Mapping

_COMMENT = re.compile(r"# (HELP|TYPE) (\S+)")
_SAMPLE = re.compile(r"([a-zA-Z_:][\w:]*)(?:\{(.*?),?\})?( +[-+\w.]+(?: -?\d+)?)", re.ASCII)
_OWN_REPLICA_LABEL = re.compile(r'(^|",\s*)replica="')


def merged(expositions: Mapping[str, str]) -> bytes:
    """A family's lines must stay together, under one HELP and one TYPE."""
    families: dict[str, tuple[dict[str, str], list[str]]] = {}
    for replica, exposition in expositions.items():
        family = ""
        for line in exposition.splitlines():
            if comment := _COMMENT.match(line):
                family = comment[2]
                families.setdefault(family, ({}, []))[0].setdefault(comment[1], line)
            elif sample := _SAMPLE.fullmatch(line):
                name, labels, value = sample.groups("")
                family = family if family and name.startswith(family) else name
                labels = _OWN_REPLICA_LABEL.sub(r'\1exported_replica="', labels)
                labels = f'replica="{replica}"{"," * bool(labels)}{labels}'
                families.setdefault(family, ({}, []))[1].append(f"{name}{{{labels}}}{value}")
    lines = (line for about, samples in families.values() for line in (*about.values(), *samples))
    return "".join(f"{line}\n" for line in lines).encode()
