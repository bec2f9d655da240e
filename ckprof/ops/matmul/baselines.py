"""What a product is measured against."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ckprof.core.device import Device
from ckprof.core.errors import InstanceError, Status
from ckprof.core.op import Baseline, Variant
from ckprof.core.plan import Launch, Plan, ceil_div
from ckprof.ops.matmul import cublaslt
from ckprof.ops.matmul.problem import Gemm
from ckprof.ops.matmul.product import Product
from ckprof.ops.matmul.reference import UNFUSED

_PASS_SOURCE = Path(__file__).with_name("unfused.cu")
_PASS_ROWS, _PASS_THREADS = 4, 128


def _vendor_variants(product: Product, device: Device) -> list[Variant]:
    if device.emulated:
        raise InstanceError(Status.UNSUPPORTED, "cuBLASLt needs a GPU")
    if product.k == 0:
        raise InstanceError(Status.UNSUPPORTED, "there is no product to sum")
    return [
        Variant(plan, {"algorithm": index, "version": cublaslt.version()})
        for index, plan in enumerate(cublaslt.plans(product))
    ]


def _fused(problem: Gemm, device: Device) -> Sequence[Variant]:
    return _vendor_variants(problem.product, device)


def _unfused_bounds(problem: Gemm) -> Sequence[str]:
    return [UNFUSED] if problem.product.bias or problem.product.activation != "none" else []


def _unfused(problem: Gemm, device: Device) -> Sequence[Variant]:
    p = problem.product
    if not _unfused_bounds(problem):
        return ()
    products = _vendor_variants(replace(p, bias=None, activation="none"), device)
    finish = epilogue_pass(replace(p, alpha=1.0, beta=0.0, c=None))
    return [
        Variant(Plan((*v.plan.steps, finish), (), v.plan.workspace_bytes), v.params, UNFUSED)
        for v in products
    ]


def epilogue_pass(p: Product) -> Launch:
    kernel = p.kernel(_PASS_SOURCE, "epilogue_pass", block_rows=_PASS_ROWS, threads=_PASS_THREADS)
    columns = _PASS_THREADS * 16 // p.d.dtype.size
    grid = (p.tiles(_PASS_ROWS, columns),)
    return Launch(kernel, grid, (_PASS_THREADS,), (p.argument, ceil_div(p.n, columns)))


BASELINES = (
    Baseline("cublaslt", _fused, cublaslt.version),
    Baseline("unfused", _unfused, bounds=_unfused_bounds),
)
