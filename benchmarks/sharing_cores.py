"""How OpenMP's waiting changes the speed of training: alone on the machine, and with two runs at once."""

import os
import subprocess
import sys
import time

from tabulate import tabulate

from packlight.cli.main import SPINS

WAYS = {
    "OpenMP's own": {},
    "passive": {"OMP_WAIT_POLICY": "passive"},
    "packlight's": {"GOMP_SPINCOUNT": SPINS},
}
_SECONDS = 3


def steps_a_second() -> float:
    """It starts when a line arrives, so that runs overlap."""
    import torch

    from packlight.networks.builtin import convnet

    network, images = convnet(), torch.rand(16, 3, 32, 32)
    optimizer = torch.optim.SGD(network.parameters(), 0.0)
    network(images).sum().backward()
    print(flush=True)
    input()
    start, steps = time.perf_counter(), 0
    while (passed := time.perf_counter() - start) < _SECONDS:
        network(images).sum().backward()
        optimizer.step()
        steps += 1
    return steps / passed


def at_once(count: int, variables: dict[str, str]) -> float:
    """The steps a second of each of so many runs."""
    environment = {key: value for key, value in os.environ.items() if "OMP_" not in key} | variables
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    runs = [
        subprocess.Popen([sys.executable, __file__, "run"], env=environment, **pipes) for _ in range(count)
    ]
    for run in runs:
        run.stdout.readline()
    for run in runs:
        print(file=run.stdin, flush=True)
    return sum(float(run.communicate()[0]) for run in runs) / count


if __name__ == "__main__":
    if sys.argv[1:] == ["run"]:
        print(steps_a_second())
    else:
        rows = [[name, at_once(1, variables), at_once(2, variables)] for name, variables in WAYS.items()]
        print(tabulate(rows, ["steps a second", "alone", "two at once"], "github", floatfmt=".1f"))
