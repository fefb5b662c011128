"""Where an entry's URLs come from, when they change while the gateway runs."""

from collections.abc import Iterator

from dprouter.config import values
from dprouter.config.mistakes import Mistake
from dprouter.config.section import Section, Written


class Pods(Section):
    selector: values.Name
    namespace: values.Name | None = None
    port: values.Port = 8000
    scheme: values.Scheme = "http"


class Discover(Section):
    file: values.AbsolutePath | None = None
    kubernetes: Pods | None = None

    @classmethod
    def _clashes(cls, written: Written) -> Iterator[Mistake]:
        if len(written) != 1:
            yield Mistake((), 'needs either "file" or "kubernetes"')
