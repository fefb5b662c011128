"""The child process of `fetch_model`: pick a model's files, download them, report on stdout."""

from __future__ import annotations

import contextlib
import glob
import json
import logging
import os
import re
import signal
import sys
import threading
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import NoReturn

import msgspec
import psutil
from huggingface_hub import constants, errors, hf_hub_download, list_repo_tree, model_info
from rich.filesize import decimal

from dprouter.diagnosis.checks.facts import GGUF_SHARD, Sizes, weights_in
from dprouter.fleet.hub import Fetched, ModelUnavailable, Note, Order, Refused, Report

ANSWER_TIMEOUT = 8
PROGRESS_INTERVAL = 3

# Configs, tokenizers, chat templates and remote code.
SUPPORT = r"(?<!\.index)\.(json|txt|jinja|py|ya?ml|model(\.v\w+)?|tiktoken|spm|bpe|codes|vocab)$"
EXPORTS = r"(^|/)(\.|(onnx|openvino|coreml|original|metal|runs|checkpoint)[^/]*/)"
TOKENIZER = r"tokenizer\.(json|model)|vocab|tekken|\.(model|tiktoken|spm)$"
DEFAULT_QUANTS = ("Q4_K_M", "Q4_K_S", "Q4_0", "Q5_K_M", "Q6_K", "Q8_0", "BF16", "F16")


def support_files(sizes: Sizes) -> list[str]:
    names = [name for name in sizes if not re.search(EXPORTS, name)]
    # Embedding models keep extra layers in folders such as 2_Dense, or in small .pt files.
    modules = {os.path.dirname(name) for name in names if re.match(r"\d+_.*/", name)}
    return [
        *(name for name in names if re.search(SUPPORT, name)),
        *(name for name in names if name.endswith(".pt") and sizes[name] < 20e6),
        *(name for folder in modules for name in weights_in(folder, names)),
    ]


def gguf_shards(names: Collection[str], wanted: str | None) -> list[str]:
    """Return every shard of the model that `wanted` names: a file, a quantisation or neither."""
    ggufs = {name for name in names if name.lower().endswith(".gguf")}
    firsts = {GGUF_SHARD.sub(r"-00001-of-\2", name) for name in ggufs}
    models = sorted(name for name in firsts if not re.search("mmproj|imatrix", name))
    if wanted in ggufs:
        matches = [wanted]
    elif wanted is None and len(models) == 1:
        matches = models
    else:
        matches = [
            name
            for quant in ([wanted] if wanted else DEFAULT_QUANTS)
            for name in sorted(models, key=len)
            if re.search(rf"(^|[-._/]){re.escape(quant)}[-./]", name, re.IGNORECASE)
        ]
    if not matches:
        what = f"no GGUF file matches {wanted or 'a usual quantisation'}"
        raise ModelUnavailable("model-not-found", f"{what}; it has {', '.join(models) or 'none'}")
    shard = GGUF_SHARD.search(matches[0])
    numbers = range(1, int(shard[2]) + 1 if shard else 2)
    return [GGUF_SHARD.sub(rf"-{number:05}-of-\2", matches[0]) for number in numbers]


def whole_model(folder: Path, order: Order) -> Path | None:
    """Return what to hand the engine if `folder` holds all of the model, whoever filled it."""
    names = {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}
    if order.weights == "gguf":
        shards = gguf_shards(names, order.variant)
        return folder / shards[0] if names.issuperset(shards) else None
    weights = weights_in("", names)
    if index := next((name for name in weights if name.endswith(".json")), None):
        weighed = names.issuperset(json.loads((folder / index).read_bytes())["weight_map"].values())
    else:
        weighed = bool(weights) and not any("-of-" in name for name in weights)
    configured = not names.isdisjoint({"config.json", "params.json"})
    has_tokenizer = any(re.search(TOKENIZER, name) for name in names)
    return folder if weighed and configured and has_tokenizer else None


class HuggingFace:
    token_variable = "HF_TOKEN"

    def __init__(self, order: Order) -> None:
        self.repo, self.revision = order.repo, order.revision or "main"
        self.home = Path(constants.HF_HUB_CACHE, "models--" + self.repo.replace("/", "--"))
        self.ref = self.home / "refs" / self.revision
        # The library lets this setting win over any timeout that it is passed.
        constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, 30)

    def cached(self) -> Path:
        commit = self.ref.read_text().strip() if self.ref.exists() else self.revision
        return self.home / "snapshots" / commit

    def list_files(self) -> Sizes:
        info = model_info(self.repo, revision=self.revision, files_metadata=True)
        self.commit = info.sha or self.revision
        sizes = {file.rfilename: file.size or 0 for file in info.siblings or ()}
        if not any(sizes.values()):  # some mirrors give sizes only in the tree, some have no tree
            with contextlib.suppress(errors.HfHubHTTPError):
                tree = list_repo_tree(self.repo, revision=self.commit, recursive=True)
                sizes |= {entry.path: getattr(entry, "size", 0) for entry in tree}
        return sizes

    def download(self, name: str) -> Path:
        return Path(hf_hub_download(self.repo, name, revision=self.commit))

    def finish(self) -> Path:
        """Move the branch only now, so that a broken-off update leaves the old copy usable."""
        snapshot = self.home / "snapshots" / self.commit
        if snapshot != self.cached():
            with contextlib.suppress(OSError):  # a shared cache may be read-only
                self.ref.parent.mkdir(parents=True, exist_ok=True)
                self.ref.write_text(self.commit)
        return snapshot


class ModelScope:
    token_variable = "MODELSCOPE_API_TOKEN"

    def __init__(self, order: Order) -> None:
        from modelscope.hub.api import HubApi
        from modelscope.hub.snapshot_download import snapshot_download

        self.repo, self.revision = order.repo, order.revision or "master"
        self.api, self.snapshot = HubApi, snapshot_download

    def cached(self) -> Path:
        return Path(self.snapshot(self.repo, self.revision, local_files_only=True))

    def list_files(self) -> Sizes:
        files = self.api().get_model_files(self.repo, self.revision, recursive=True)
        return {file["Path"]: file["Size"] or 0 for file in files}

    def download(self, name: str) -> Path:
        folder = self.snapshot(self.repo, self.revision, allow_patterns=[glob.escape(name)])
        return Path(folder, name)

    finish = cached


class Download:
    def __init__(self, order: Order, report: Callable[[Report], None]) -> None:
        self.order, self.report = order, report
        self.hub = ModelScope(order) if order.hub == "modelscope" else HuggingFace(order)
        self.pool = ThreadPoolExecutor(8)

    def run(self) -> Fetched | Refused:
        refusal, trouble = None, "HF_HUB_OFFLINE is set"
        if not constants.HF_HUB_OFFLINE:
            try:
                return Fetched(str(self.from_hub()))
            except Exception as error:  # each hub, and each version of it, has errors of its own
                refusal = self.refusal(error)
                trouble = refusal.message if refusal else f"download failed ({summary(error)})"
        with contextlib.suppress(Exception):
            if path := whole_model(self.hub.cached(), self.order):
                level = logging.INFO if constants.HF_HUB_OFFLINE else logging.WARNING
                self.report(Note(level, f"{trouble}; using the cached copy"))
                return Fetched(str(path))
        if refusal:
            return Refused(refusal.cause, f"{self.order.model}: {refusal.message}")
        self.report(
            Note(logging.WARNING, f"{trouble}; no whole copy is cached, the engine may try")
        )
        return Fetched(self.order.model)

    def from_hub(self) -> Path:
        weights, sizes = self.list_weights()
        if self.order.weights == "gguf":
            self.transfer([weights], sizes)
            return self.hub.finish() / weights[0]
        # Weights come last, so a folder whose weights are whole has all the rest.
        self.transfer([support_files(sizes), weights], sizes)
        return self.hub.finish()

    def list_weights(self) -> tuple[list[str], Sizes]:
        """Return the files of weights that the engine needs, and the size of every file."""
        listing = self.pool.submit(self.hub.list_files)
        if wait([listing], ANSWER_TIMEOUT).not_done:
            raise TimeoutError(f"the hub gave no answer in {ANSWER_TIMEOUT} s")
        sizes = listing.result()
        if self.order.weights == "gguf":
            return gguf_shards(sizes, self.order.variant), sizes
        if weights := weights_in("", sizes):
            return weights, sizes
        if any(name.endswith(".gguf") for name in sizes):
            raise ModelUnavailable("model-not-found", "it has only GGUF weights: use a GGUF engine")
        raise LookupError("it has no safetensors or PyTorch weights")

    def transfer(self, stages: list[list[str]], sizes: Sizes) -> None:
        total, done = sum(sizes.get(name, 0) for stage in stages for name in stage), 0
        for stage in stages:
            jobs = {self.pool.submit(self.hub.download, name): name for name in stage}
            while jobs:
                for job in wait(jobs, PROGRESS_INTERVAL, "FIRST_EXCEPTION").done:
                    job.result()
                    done += sizes.get(jobs.pop(job), 0)
                if jobs:
                    so_far = decimal(done + sum(partial_files().values()))
                    self.report(Note(logging.INFO, f"downloaded {so_far} of {decimal(total)}"))

    def refusal(self, error: Exception) -> Refused | None:
        """Tell a definite no from a hub that is merely out of reach."""
        if isinstance(error, ModelUnavailable):
            return Refused(error.cause, error.message)
        if isinstance(error, errors.HFValidationError):
            return Refused("model-not-found", "neither a local path nor a hub id like org/name")
        if isinstance(error, errors.LocalEntryNotFoundError):  # wraps what the hub said
            error = error.__cause__ if isinstance(error.__cause__, Exception) else error
        status = getattr(getattr(error, "response", error), "status_code", None)
        token = self.hub.token_variable
        if isinstance(error, errors.RevisionNotFoundError):
            return Refused("model-not-found", f"the hub has no revision {self.hub.revision}")
        # Hugging Face answers 401 for a repository that doesn't exist, as for a private one.
        hidden = type(error) is errors.RepositoryNotFoundError or "Invalid username" in str(error)
        if status == 404 or hidden:
            return Refused("model-not-found", f"not found on the hub; if private, set {token}")
        if status in (401, 403):
            fix = f"accept the model's terms, and set {token} to a valid token of that account"
            return Refused("model-access", f"the hub refused access ({status}): {fix}")
        return None


def summary(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:300] or type(error).__name__


def partial_files() -> Sizes:
    """What this process is downloading now. Every library's progress hooks differ; this doesn't."""
    sizes = {}
    for file in psutil.Process().open_files():
        if file.path.endswith(".incomplete"):
            with contextlib.suppress(OSError):
                sizes[file.path] = os.path.getsize(file.path)
    return sizes


def leave() -> NoReturn:
    """End without waiting for transfers, and drop partial files that nothing would resume."""
    try:
        for path in partial_files():
            if re.search(r"/blobs/\w+\.\w+\.incomplete$", path):  # named at random
                Path(path).unlink(missing_ok=True)
    finally:
        os._exit(0)


def leave_with_gateway() -> NoReturn:
    os.read(0, 1)
    leave()


def main(job: Callable[[Order, Callable[[Report], None]], Report]) -> NoReturn:
    for from_terminal in (signal.SIGINT, signal.SIGHUP):  # the gateway decides what these mean
        signal.signal(from_terminal, signal.SIG_IGN)
    threading.Thread(target=leave_with_gateway, daemon=True).start()
    channel = os.dup(1)
    os.dup2(2, 1)  # libraries print

    def report(message: Report) -> None:
        os.write(channel, msgspec.json.encode(message) + b"\n")

    order = msgspec.json.decode(sys.argv[1], type=Order)
    try:
        report(job(order, report))
    except ImportError as error:
        report(Note(logging.WARNING, f"{error} (`pip install {order.hub}`); the engine may try"))
        report(Fetched(order.model))
    leave()


if __name__ == "__main__":
    main(lambda order, report: Download(order, report).run())
