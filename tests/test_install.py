"""The wheel, built as a release is: from the source distribution."""

import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.support.gateway import standin_program

ROOT = Path(__file__).parents[1]

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    dist = tmp_path_factory.mktemp("dist")
    subprocess.run([sys.executable, "-m", "build", "--outdir", dist, ROOT], check=True, timeout=600)
    [built] = dist.glob("*.whl")
    return built


def test_the_wheel_carries_the_profiles_inside_its_only_package(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
    profiles = {f"dprouter/engines/{path.name}" for path in (ROOT / "engines").glob("*.yaml")}
    assert "dprouter/engines/vllm.yaml" in profiles
    assert profiles <= names
    assert {name.split("/")[0] for name in names if ".dist-info/" not in name} == {"dprouter"}


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_serves_from_outside_the_checkout(serve, wheel, tmp_path, source):
    if source == "git" and not (ROOT / ".git").exists():
        pytest.skip("not a git checkout")
    venv = tmp_path / "venv"
    subprocess.run([sys.executable, "-m", "venv", venv], check=True)
    requirement = wheel if source == "wheel" else f"git+{ROOT.as_uri()}"
    subprocess.run([venv / "bin/pip", "install", "-q", requirement], check=True, timeout=600)
    standin_program(venv / "bin/vllm")
    entry = {"model": "org/model", "hub": "none", "name": "m", "engine": "vllm", "gpus": "none"}
    gateway = serve(entry, options={"program": [venv / "bin/dprouter"]})
    assert gateway.chat().status_code == 200
