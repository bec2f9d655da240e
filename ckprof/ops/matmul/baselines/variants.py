"""What a product is measured against."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from ckprof.core.device import Device
from ckprof.core.errors import InstanceError, Status
from ckprof.core.op import STANDARD, Baseline, Variant
from ckprof.core.plan import WORKSPACE, HostCall, Launch, Plan, ceil_div, round_up
from ckprof.ops.matmul.activations import Activation
from ckprof.ops.matmul.baselines import cublaslt, cusparselt
from ckprof.ops.matmul.problems.dense import Gemm
from ckprof.ops.matmul.problems.reference import SHORT_SUMS, UNFUSED
from ckprof.ops.matmul.product import Product
from ckprof.ops.sparsity.patches import Patches

_PASS_SOURCE = Path(__file__).with_name("unfused.cu")
_PASS_ROWS, _PASS_THREADS = 4, 128


def _require_work(library: str, product: Product, device: Device) -> None:
    if device.emulated:
        raise InstanceError(Status.UNSUPPORTED, f"{library} needs a GPU")
    if product.k == 0:
        raise InstanceError(Status.UNSUPPORTED, "there is no product to sum")


def _cublaslt_variants(product: Product, device: Device) -> list[Variant]:
    _require_work("cuBLASLt", product, device)
    return [
        Variant(plan, {"algorithm": index, "version": cublaslt.version()})
        for index, plan in enumerate(cublaslt.plans(product))
    ]


def _fused(problem: Gemm, device: Device) -> Sequence[Variant]:
    return _cublaslt_variants(problem.product, device)


def _unfused_bounds(problem: Gemm) -> Sequence[str]:
    """An int8 product would saturate early, and a step has no slope to bound the rounding by."""
    p = problem.product
    has_pass = p.bias or p.activation.name != "none"
    return [UNFUSED] if has_pass and not p.dtype.is_integer and not p.activation.has_step else []


def _unfused(problem: Gemm, device: Device) -> Sequence[Variant]:
    p = problem.product
    if not _unfused_bounds(problem):
        return ()
    products = _cublaslt_variants(replace(p, bias=None, activation=Activation()), device)
    finish = epilogue_pass(replace(p, alpha=1.0, beta=0.0, c=None))
    return [
        Variant(Plan((*v.plan.steps, finish), (), v.plan.workspace_bytes), v.params, UNFUSED)
        for v in products
    ]


def prune_into_workspace(p: Product) -> Launch:
    a = p.a.tensor
    return Patches(256, 16, 1).launch("strip", not p.a.transposed, a, replace(a, name=WORKSPACE))


def _after_pruned(p: Product) -> int:
    return round_up(p.a.tensor.span_bytes, 1024)


def _sparse_bounds(problem: Gemm) -> Sequence[str]:
    return [SHORT_SUMS] if problem.dtype.is_fp8 else []


def _cusparselt(problem: Gemm, device: Device) -> Sequence[Variant]:
    p = problem.product
    _require_work("cuSPARSELt", p, device)
    plan = cusparselt.plan(p, _after_pruned(p))
    plan = replace(plan, setup=(prune_into_workspace(p), *plan.setup))
    (bound,) = _sparse_bounds(problem) or [STANDARD]
    return [Variant(plan, {"version": cusparselt.version()}, bound)]


def _dense(problem: Gemm, device: Device) -> Sequence[Variant]:
    """cuBLASLt on the pruned operand, zeros and all."""
    p = problem.product
    start = _after_pruned(p)

    def call(
        run: Callable[[Mapping[str, int], int], None], at: Mapping[str, int], stream: int
    ) -> None:
        run({**at, p.a.tensor.name: at[WORKSPACE], WORKSPACE: at[WORKSPACE] + start}, stream)

    def on_pruned(plan: Plan) -> Plan:
        steps = (HostCall(partial(call, s.function)) for s in plan.steps if isinstance(s, HostCall))
        return Plan(tuple(steps), (prune_into_workspace(p),), start + plan.workspace_bytes)

    return [replace(v, plan=on_pruned(v.plan)) for v in _cublaslt_variants(p, device)]


def epilogue_pass(p: Product) -> Launch:
    kernel = p.kernel(_PASS_SOURCE, "epilogue_pass", block_rows=_PASS_ROWS, threads=_PASS_THREADS)
    columns = _PASS_THREADS * 16 // p.out_dtype.size
    grid = (p.tiles(_PASS_ROWS, columns),)
    return Launch(kernel, grid, (_PASS_THREADS,), (p.argument, ceil_div(p.n, columns)))


BASELINES = (
    Baseline("cublaslt", _fused, cublaslt.version),
    Baseline("unfused", _unfused, bounds=_unfused_bounds),
)
SPARSE_BASELINES = (
    Baseline("cusparselt", _cusparselt, cusparselt.version, _sparse_bounds),
    Baseline("cublaslt", _dense, gain="dense"),
)
