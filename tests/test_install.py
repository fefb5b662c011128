"""The wheel, built as a release is: from the source distribution."""

import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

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
