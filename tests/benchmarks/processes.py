"""Runs a command, and measures what it takes."""

import os
import subprocess
import sys
import time
from typing import NamedTuple

import click

LAUNCHER = """
import resource, subprocess, sys
status = subprocess.run(sys.argv[1:], stdout=sys.stderr).returncode
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(usage.ru_utime + usage.ru_stime, usage.ru_maxrss)
sys.exit(f"Ended by signal {-status}" if status < 0 else status)
"""


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_gb: float


def cost(arguments, environment=None):
    """A launcher stands between, as a child starts with its parent's peak memory."""
    start = time.perf_counter()
    done = subprocess.run([sys.executable, "-c", LAUNCHER, *arguments], capture_output=True, text=True, env=environment)
    if done.returncode:
        raise click.ClickException(f"{' '.join(map(os.fspath, arguments))} failed:\n{done.stderr}")
    cpu_seconds, kilobytes = map(float, done.stdout.split())
    return Cost(time.perf_counter() - start, cpu_seconds, kilobytes * 1024 / 1e9)
