"""Fuzz the parsers with atheris: `make fuzz ARGS="--seconds 60 [TARGET ...]"`.

An input that breaks one is printed. Fix the fault, and add it to tests/unit/test_parsers.py.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["modelport"]):
    from targets import TARGETS


def fuzz(name: str, seconds: int) -> bool:
    """In a process of its own, since libFuzzer ends it."""
    with tempfile.TemporaryDirectory() as folder:
        for number, seed in enumerate(TARGETS[name][1]):
            Path(folder, str(number)).write_bytes(seed)
        flags = [
            f"-max_total_time={seconds}",
            "-max_len=4096",
            "-timeout=10",
            "-print_final_stats=1",
        ]
        done = subprocess.run(
            [sys.executable, __file__, *flags, f"-artifact_prefix={folder}/found-", folder],
            env=os.environ | {"FUZZ_TARGET": name},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            check=False,
        )
        lines = [f"{name}: {''.join(re.findall(r'executed_units: ([0-9]+)', done.stdout))} inputs"]
        if done.returncode:
            lines.append(
                re.sub(r"(?m)^(#[0-9]|INFO|stat::|0x|Base64).*\n", "", done.stdout)[-3000:]
            )
            lines += [repr(file.read_bytes()) for file in Path(folder).glob("found-*")]
        print("\n".join(lines), flush=True)
        return done.returncode == 0


def main() -> None:
    if name := os.environ.get("FUZZ_TARGET"):
        atheris.Setup(sys.argv, TARGETS[name][0])
        atheris.Fuzz()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=60, help="for each target")
    parser.add_argument("targets", nargs="*", help=", ".join(TARGETS))
    given = parser.parse_args()
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        passed = list(pool.map(lambda name: fuzz(name, given.seconds), given.targets or TARGETS))
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
