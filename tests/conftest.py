"""One suite for both backends: it runs on the GPU where there is one, and else on the emulator."""

import itertools
import json
import os
import textwrap
from functools import cache
from typing import NamedTuple

import hypothesis
import numpy as np
import pytest
from click.testing import CliRunner

from ckprof import ops
from ckprof.backends.cuda.driver import why_no_gpu
from ckprof.cli.main import main
from ckprof.core.settings import Settings
from ckprof.profiler.profiler import Profiler

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")
# Inductor takes longer to probe the host's vector instructions than to compile every test's model.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (absence := why_no_gpu()):
        pytest.skip(f"needs a GPU, but {absence}")


@pytest.fixture(scope="session")
def profilers():
    """A profiler for each backend, kept for the whole run."""
    opened = []

    @cache
    def profiler(backend):
        opened.append(Profiler(Settings(backend=backend)))
        return opened[-1]

    yield profiler
    for each in opened:
        each.close()


@pytest.fixture(scope="session")
def profile(profilers):
    """profile(op, **flags) gives the record. Timing, baselines and edges must be asked for."""

    def run(op, *, backend="auto", **flags):
        op = ops.find(op) if isinstance(op, str) else op
        sizes = {name: flags.pop(name) for name in op.problem.options() if name in flags}
        settings = Settings.of(**{"time": False, "baselines": False, "edge_draws": False, **flags})
        return profilers(backend).profile(op, op.problem.of(**sizes), settings)

    return run


@pytest.fixture
def npy(tmp_path):
    """npy(a=array, ...) gives the value of --load."""
    numbers = itertools.count()

    def store(**arrays):
        paths = {name: tmp_path / f"{name}{next(numbers)}.npy" for name in arrays}
        for name, array in arrays.items():
            np.save(paths[name], array)
        return [f"{name}={path}" for name, path in paths.items()]

    return store


@pytest.fixture
def compute(profile, npy, tmp_path):
    """Runs an op on the given inputs, requires a pass, and gives the tensors that it saved."""

    def run(op, inputs, **flags):
        record = profile(op, load=npy(**inputs), save=str(tmp_path / "saved"), **flags)
        assert record.tested and not record.failures, record.failures
        return {path.stem: np.load(path) for path in (tmp_path / "saved").iterdir()}

    return run


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def records(self):
        return [json.loads(line) for line in self.out.splitlines()]


@pytest.fixture
def ckprof():
    """Runs a command line. Its first argument is split at spaces, and the others are not."""

    def run(line, *words):
        arguments = [*line.split(), *map(str, words)]
        done = CliRunner().invoke(main, arguments, catch_exceptions=False)
        return Outcome(done.exit_code, done.stdout, done.stderr)

    return run


@pytest.fixture
def sweep(tmp_path):
    """sweep(text) gives the path of a file that holds it."""

    def write(text, name="sweep.yaml"):
        path = tmp_path / name
        path.write_bytes(text if isinstance(text, bytes) else textwrap.dedent(text).encode())
        return path

    return write
