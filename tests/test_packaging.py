"""The package as others install it."""

import json
import shutil
import site
import subprocess
import sys
import tomllib
import venv
from pathlib import Path

import pytest

from kodkod import __version__

ROOT = Path(__file__).parents[1]
TINY = ROOT / "tests/data/vectors/exl2/tiny-llama"


def test_kernels_has_no_init_file():
    # Through the link at the root, it would shadow Hugging Face's `kernels` and break importing transformers.
    assert (ROOT / "kodkod/kernels").is_dir() and not (ROOT / "kodkod/kernels/__init__.py").exists()


def run(*command, cwd=None):
    subprocess.run(list(map(str, command)), cwd=cwd, check=True)


def wheel(source):
    run(sys.executable, "-m", "build", source)  # by way of the sdist
    return next(source.glob("dist/*.whl"))


def git_url(source):
    run("git", "init", "--quiet", cwd=source)
    run("git", "add", ".", cwd=source)
    run("git", "-c", "user.name=Test", "-c", "user.email=test@example.com", "commit", "-qm", "Test", cwd=source)
    return f"git+{source.as_uri()}"


def modules(package):
    return {path.relative_to(package) for path in package.rglob("*.py")}


@pytest.mark.slow
@pytest.mark.parametrize("package", [wheel, git_url])
def test_it_installs_elsewhere_and_serves(tmp_path, package):
    from tests.server.running import serving

    source, target = tmp_path / "source", tmp_path / "venv"
    shutil.copytree(ROOT / "kodkod", source / "kodkod", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", "server", "engine", "kernels"):
        shutil.copy(ROOT / name, source, follow_symlinks=False)
    venv.create(target, with_pip=True)
    run(target / "bin/pip", "install", "--no-deps", package(source))
    shutil.rmtree(source)

    # The small dependencies are resolved afresh, since the development tools hold some back to older versions.
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    run(target / "bin/pip", "install", *(line for line in declared if not line.startswith(("torch", "triton"))))
    # The large ones are borrowed. A folder that is named in a .pth file does not bring its editable installs along.
    packages = next(target.glob("lib/python*/site-packages"))
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    assert (packages / f"kodkod-{__version__}.dist-info").is_dir()
    assert modules(packages / "kodkod") == modules(ROOT / "kodkod")

    expected = json.loads((TINY / "expected.json").read_text())
    with serving(TINY, command=[target / "bin/kodkod"], env={"PYTHONPATH": ""}) as server:
        reply = server.complete(prompt=expected["prompt"], temperature=0, max_tokens=16)
    assert reply["choices"][0]["text"] == expected["greedy_text"]
