"""Runs tests/integrations/steps.c, which takes any version of llama.cpp through several models."""

import subprocess

from support.llama_loader import Run, environment_with
from support.paths import ROOT

STEPS_SOURCE = ROOT / "tests" / "integrations" / "steps.c"


def run_steps(command, out, *steps, **variables):
    """What the program prints is in the figures, under "printed"."""
    done = subprocess.run([*command, out, *steps], env=environment_with(variables), capture_output=True)
    log = done.stderr.decode(errors="replace")
    assert done.returncode in (0, 1), log[-2000:]  # never a crash
    return Run(None if done.returncode else out.read_bytes(), log, {"printed": done.stdout.decode()})
