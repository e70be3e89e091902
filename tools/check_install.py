#!/usr/bin/env python3
"""Installs Tokenmill in each way that users can, and has it answer a prompt outside the checkout.

The git URL gives the last commit, and the packages need a clean tree. The wheel needs maturin on the PATH. Each way
builds a release, which takes minutes; they share their dependencies in target/.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TINY = ROOT / "tests/fixtures/tiny/llama"
TARGET = ["--target-dir", str(ROOT / "target")]


def run(folder: Path, *command: str | Path) -> str:
    return subprocess.run(command, cwd=folder, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True, check=True).stdout


def from_git(place: Path) -> None:
    run(place, "cargo", "install", "--locked", "--git", ROOT.as_uri(), "--root", place, *TARGET, "tokenmill-cli")


def from_packages(place: Path) -> None:
    run(ROOT, "cargo", "package", "--locked", "--workspace", "--no-verify", "--target-dir", place)
    for package in (place / "package").glob("*.crate"):
        with tarfile.open(package) as archive:
            archive.extractall(place / "unpacked", filter="data")
    folders = {folder.name.rpartition("-")[0]: folder for folder in (place / "unpacked").iterdir()}
    program = folders.pop("tokenmill-cli")
    del folders["tokenmill-testing"], folders["tokenmill-python"]
    # The other packages stand in for a registry, which changes their entries in the lock file and no others.
    patches = [f"--config=patch.crates-io.{name}.path={json.dumps(str(folder))}" for name, folder in folders.items()]
    run(program, "cargo", "update", "--workspace", *patches)
    run(place, "cargo", "install", "--locked", "--path", program, "--root", place, *TARGET, *patches)


def from_wheel(place: Path) -> None:
    run(ROOT, "maturin", "build", "--release", "--out", place / "wheels")
    run(place, sys.executable, "-m", "venv", place)
    run(place, place / "bin/pip", "install", *(place / "wheels").iterdir())
    run(place, place / "bin/python", "-c", "import tokenmill")


def from_git_by_pip(place: Path) -> None:
    run(place, sys.executable, "-m", "venv", place)
    run(place, "env", f"CARGO_TARGET_DIR={ROOT / 'target'}", place / "bin/pip", "install", f"git+{ROOT.as_uri()}")
    run(place, place / "bin/python", "-c", "import tokenmill")


def check(place: Path) -> None:
    golden = json.loads((TINY / "golden.json").read_text())
    shutil.copytree(TINY, place / "model")
    program = place / "bin/tokenmill"
    ids = ",".join(map(str, golden["prompt_ids"]))
    reply = json.loads(run(place, program, "run", "-m", "model", "--json", "--max-tokens", "3", "--prompt-ids", ids))
    if reply["output_ids"] != golden["greedy_ids"][:3]:
        sys.exit(f"{program} gave {reply['output_ids']}, and Transformers {golden['greedy_ids'][:3]}")
    print(f"{place.name}: {run(place, program, '--version').strip()} gives the tokens of Transformers")


def main() -> None:
    ways = {"git": from_git, "packages": from_packages, "wheel": from_wheel, "pip": from_git_by_pip}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--way", action="append", choices=ways, help="try only this one; may be repeated")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="install into new folders here, and leave them")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for way in args.way or ways:
            place = (args.keep or Path(scratch)).resolve() / way
            place.mkdir(parents=True)
            ways[way](place)
            check(place)


if __name__ == "__main__":
    main()
