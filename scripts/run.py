"""Run the demo or the tests on a machine that has only Python 3.11 or later.

    python scripts/run.py demo [--out DIR]
    python scripts/run.py test [pytest arguments]

The first use creates a virtual environment in `.venv` and installs the project into it.
"""

import hashlib
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENV_DIRECTORY = ROOT / ".venv"
PYTHON = VENV_DIRECTORY / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
TORCH_REQUIREMENT = "torch==2.13.0"  # the version used for the tests and the benchmarks


def install_project(extras: str) -> None:
    """Install the project, unless the same dependencies are already installed."""
    fingerprint = hashlib.sha256(
        (ROOT / "pyproject.toml").read_bytes() + f"{TORCH_REQUIREMENT}{ROOT}".encode()
    ).hexdigest()
    stamp_file = VENV_DIRECTORY / f"installed{extras}"
    if stamp_file.exists() and stamp_file.read_text() == fingerprint:
        return
    print(f"Installing into {VENV_DIRECTORY}. This takes a few minutes, once.", flush=True)
    venv.create(VENV_DIRECTORY, with_pip=True, symlinks=os.name != "nt")
    pip = [str(PYTHON), "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
    if subprocess.call([*pip, TORCH_REQUIREMENT, "--editable", f".{extras}"], cwd=ROOT):
        sys.exit("The installation failed: see pip's message above, then run this command again.")
    stamp_file.write_text(fingerprint)


def main() -> int:
    if sys.version_info < (3, 11):  # noqa: UP036  (any Python can start this script)
        sys.exit(f"torch_gd needs Python 3.11 or later, and this is {sys.version.split()[0]}.")
    command = sys.argv[1:2]
    arguments = sys.argv[2:]
    if command == ["demo"]:
        install_project("")
        return subprocess.call([PYTHON, "-m", "torch_gd", "demo", *arguments])
    if command == ["test"]:
        install_project("[test]")
        xdist_options = ["-n", "auto", "--maxprocesses", "4"]
        return subprocess.call([PYTHON, "-m", "pytest", *xdist_options, *arguments], cwd=ROOT)
    sys.exit(__doc__)


if __name__ == "__main__":
    sys.exit(main())
