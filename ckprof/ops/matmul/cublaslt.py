"""cuBLASLt's algorithms for a product, through nvmath-python's bindings."""

import weakref
from collections.abc import Mapping
from functools import cache, partial
from typing import Any

import numpy as np

from ckprof.core.dtypes import DType
from ckprof.core.errors import InstanceError, Status
from ckprof.core.plan import WORKSPACE, LibraryCall, Plan
from ckprof.core.tensor import Tensor
from ckprof.ops.matmul.product import Product, batch_stride
from ckprof.ops.vendor import library

_MAX_ALGORITHMS = 64  # more than the heuristic ever offers
_MAX_WORKSPACE = 64 << 20
_DATA_TYPES = {DType.FP32: 0, DType.TF32: 0, DType.FP16: 2, DType.BF16: 14}  # cudaDataType
_EPILOGUES = {
    ("none", False): "DEFAULT",
    ("none", True): "BIAS",
    ("gelu", False): "GELU",
    ("gelu", True): "GELU_BIAS",
}


@cache
def _handle() -> int:
    return int(library("cublasLt").create())


def version() -> int:
    return int(library("cublasLt").get_version())


def plans(product: Product) -> list[Plan]:
    """One plan for each algorithm that the heuristic offers, in its order."""
    errors = library("cublasLt").cuBLASLtError
    try:
        found = _Matmul(product).plans()
    except errors as error:
        raise InstanceError(Status.UNSUPPORTED, f"cuBLASLt refuses it: {error}") from None
    if not found:
        raise InstanceError(Status.UNSUPPORTED, "cuBLASLt has no algorithm for it")
    return found


class _Matmul:
    """cuBLASLt is column-major, with its bias along rows, so it computes d^T = b^T a^T."""

    def __init__(self, p: Product) -> None:
        from nvmath.bindings.cublas import ComputeType

        self._product = p
        self._lt, self._handle = library("cublasLt"), _handle()
        tf32 = p.a.tensor.dtype is DType.TF32
        compute = ComputeType.COMPUTE_32F_FAST_TF32 if tf32 else ComputeType.COMPUTE_32F
        self._operation = self._create("matmul_desc", compute, _DATA_TYPES[DType.FP32])
        self._describe("TRANSA", np.int32(p.b.k_major))
        self._describe("TRANSB", np.int32(not p.a.k_major))
        epilogue = self._lt.Epilogue[_EPILOGUES[p.activation, p.bias is not None]]
        self._describe("EPILOGUE", np.uint32(epilogue))
        if p.bias:
            self._describe("BIAS_POINTER", np.uint64(256))  # the heuristic reads its alignment
        self._tensors = p.b.tensor, p.a.tensor, p.c or p.d, p.d
        self._layouts = [self._layout(tensor) for tensor in self._tensors]
        self._scales = np.array([p.alpha, p.beta], np.float32)

    def plans(self) -> list[Plan]:
        lt = self._lt
        preference = self._create("matmul_preference")
        limit = lt.MatmulPreferenceAttribute.MAX_WORKSPACE_BYTES
        _set(lt.matmul_preference_set_attribute, preference, limit, np.uint64(_MAX_WORKSPACE))
        self._found = np.zeros(_MAX_ALGORITHMS, lt.matmul_heuristic_result_dtype)
        count = np.zeros(1, np.int32)
        lt.matmul_algo_get_heuristic(
            *(self._handle, self._operation, *self._layouts, preference),
            *(_MAX_ALGORITHMS, self._found.ctypes.data, count.ctypes.data),
        )
        sizes = self._found["workspace_size"][: count[0]].tolist()
        return [
            Plan((LibraryCall(partial(self._run, self._found[i:].ctypes.data, size)),), (), size)
            for i, size in enumerate(sizes)
        ]

    def _run(self, algorithm: int, workspace: int, at: Mapping[str, int], stream: int) -> None:
        if self._product.bias:
            self._describe("BIAS_POINTER", np.uint64(at["bias"]))
        b, a, c, d = zip((at[t.name] for t in self._tensors), self._layouts, strict=True)
        alpha = self._scales.ctypes.data
        try:
            self._lt.matmul(
                *(self._handle, self._operation, alpha, *b, *a, alpha + 4, *c, *d),
                *(algorithm, at.get(WORKSPACE, 0), workspace, stream),
            )
        except self._lt.cuBLASLtError as error:
            raise InstanceError(Status.UNSUPPORTED, f"cuBLASLt refuses it: {error}") from None

    def _create(self, kind: str, *arguments: int) -> int:
        created: int = getattr(self._lt, f"{kind}_create")(*arguments)
        weakref.finalize(self, getattr(self._lt, f"{kind}_destroy"), created)
        return created

    def _describe(self, attribute: str, value: np.generic) -> None:
        key = self._lt.MatmulDescAttribute[attribute]
        _set(self._lt.matmul_desc_set_attribute, self._operation, key, value)

    def _layout(self, tensor: Tensor) -> int:
        _, rows, columns = tensor.extents
        data_type = _DATA_TYPES[tensor.dtype]
        layout = self._create("matrix_layout", data_type, columns, rows, tensor.strides[1])
        setter, attributes = self._lt.matrix_layout_set_attribute, self._lt.MatrixLayoutAttribute
        _set(setter, layout, attributes.BATCH_COUNT, np.int32(self._product.batches))
        _set(setter, layout, attributes.STRIDED_BATCH_OFFSET, np.int64(batch_stride(tensor)))
        return layout


def _set(setter: Any, handle: int, attribute: int, value: np.generic) -> None:
    held = np.array(value)
    setter(handle, attribute, held.ctypes.data, held.nbytes)
