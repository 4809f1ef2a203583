import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT, pip_install, run_python


@pytest.fixture
def source(tmp_path):
    litter = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "*venv")
    return shutil.copytree(ROOT, tmp_path / "source", symlinks=True, ignore=litter)


def as_wheel(source):
    command = ["pip", "wheel", "--no-deps", "--no-build-isolation", "-w", source.parent, source]
    subprocess.run([sys.executable, "-m", *command], check=True)
    return next(source.parent.glob("maskops_kernels-*.whl"))


def as_git_url(source):
    author = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
    for command in (["init"], ["add", "."], [*author, "commit", "-m", "test"]):
        subprocess.run(["git", *command], cwd=source, check=True)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("package", [as_wheel, as_git_url])
def test_an_install_works_outside_the_checkout(package, source, tmp_path):
    site = tmp_path / "site"
    pip_install(package(source), site)
    shutil.rmtree(source)
    assert {path.name for path in site.iterdir() if "-info" not in path.name} == {"bin", "maskops"}
    for folder, installed in (("maskops", "maskops"), ("backends", "maskops/backends")):
        for parent, _, names in os.walk(ROOT / folder):
            for path in (Path(parent, name) for name in names if "__pycache__" not in parent):
                assert (site / installed / path.relative_to(ROOT / folder)).is_file()
    assert list(site.glob("*-info/licenses/LICENSE"))
    code = """
        import numpy, maskops, maskops.backends.cpu_numpy as backend
        logits, bitmask = numpy.arange(4.0), numpy.array([0b0101], "i4")
        maskops.apply_token_bitmask_inplace(logits, bitmask)
        print(logits.argmax(), backend.__file__, maskops.explain(logits, bitmask).table, sep="\\n")
    """
    best, *paths = run_python(code, cwd=tmp_path, PYTHONPATH=site).splitlines()
    assert best == "2"
    assert all(path.startswith(str(site)) for path in paths)
