"""Finds an output's shape and strides as formulas of a size that torch.compile keeps symbolic.

A description is ordinary Python, which a symbol would not survive. So it is sampled instead.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from fractions import Fraction
from typing import Any

from ckprof.core.errors import UsageError
from ckprof.core.problem import Problem
from ckprof.core.tensor import View

_ROUND = 15 << 12  # a multiple of any likely tile or block
_PROBES = (1, 2, 3, 8, 64, 1000, 1024, _ROUND - 1, _ROUND, _ROUND + 1, 2 * _ROUND)


def outputs_at(size: Any, problem_at: Callable[[int], Problem]) -> dict[str, View]:
    """Returns the outputs' views by name. Where no formula fits, a symbol is fixed at its value."""
    if isinstance(size, int):
        return _outputs(problem_at(size))
    samples = {}
    for probe in _PROBES:
        with suppress(UsageError):  # the op has no such size
            samples[probe] = _outputs(problem_at(probe))
    try:
        return {name: _fitted_view(name, samples, size) for name in samples[_ROUND]}
    except LookupError:
        return _outputs(problem_at(int(size)))


def _outputs(problem: Problem) -> dict[str, View]:
    return {tensor.name: tensor.view for tensor in problem.tensors() if not tensor.is_read}


def _fitted_view(name: str, samples: Mapping[int, Mapping[str, View]], size: Any) -> View:
    views = {probe: each[name] for probe, each in samples.items()}
    dtype, axes = views[_ROUND].dtype, range(len(views[_ROUND].shape))
    shape = (_fitted({x: view.shape[i] for x, view in views.items()}, size) for i in axes)
    strides = (_fitted({x: view.strides[i] for x, view in views.items()}, size) for i in axes)
    return View(dtype, tuple(shape), tuple(strides))


def _fitted(values: Mapping[int, int], size: Any) -> Any:
    """Fits (p size + r) // q to the values, which covers constants, multiples and block counts."""
    p, q = Fraction(values[2 * _ROUND] - values[_ROUND], _ROUND).as_integer_ratio()
    r = max(q * value - p * x for x, value in values.items())
    if any((p * x + r) // q != value for x, value in values.items()):
        raise LookupError
    return (p * size + r) // q if p else r
