"""Launches kernels and encodes tensor maps.

A tuned function waits for both, so they call the driver through ctypes, which costs the least.
"""

import ctypes
import struct
import threading
from collections.abc import Callable, Mapping
from functools import cache, lru_cache
from typing import Any

from cuda.bindings import driver

from ckprof.backends.arguments import Arguments
from ckprof.core.errors import InstanceError, Status, Unsupported
from ckprof.core.plan import Call, KernelLaunch, TensorMap
from ckprof.core.symbols import filler

_PORTABLE_CLUSTER = 8
_LAST_FAULTY_DRIVER, _SMALL_TENSOR_BYTES = 13010, 128 << 10
_SWIZZLED_WIDTHS = (16, 32, 64, 128)  # bytes, in the order of CUtensorMapSwizzle
_UNSIGNED = {1: 0, 2: 1, 4: 2, 8: 4}  # CUtensorMapDataType, by an element's bytes
_NO_INTERLEAVE, _PROMOTION_TO_128_BYTES = 0, 2
_MAP_BYTES, _MOST_AXES = 128, 5
_UNIT_STEPS = struct.pack("5I", *[1] * _MOST_AXES)
_LONGS, _INTS = ([struct.Struct(code * n).pack for n in range(_MOST_AXES + 1)] for code in "qi")
_Room = ctypes.c_char * (2 * _MAP_BYTES)
_CONFIG = struct.Struct("7IPPI4x")  # CUlaunchConfig: grid, block, shared bytes, stream, attributes


@cache
def _library() -> Any:
    return ctypes.CDLL("libcuda.so.1")


def launcher(function: Any, launch: KernelLaunch) -> Callable[[int], Call]:
    """Returns a function of any open size, which gives the call that launches CuPy's `function`."""
    block, cluster = (*launch.block, 1, 1)[:3], launch.cluster
    if cluster > 1 and not _holds_cluster(function, block, launch.shared_bytes, cluster):
        raise Unsupported(f"this GPU has no room for a cluster of {cluster} such blocks")
    listed = _attributes(cluster, launch.pdl, launch.cooperative)
    attributes, grid_at = (ctypes.addressof(listed), len(listed)), filler((*launch.grid, 1, 1)[:3])
    arguments, turn = Arguments(launch.arguments, encoded_map), threading.Lock()
    start, handle = _library().cuLaunchKernelEx, ctypes.c_void_p(function.ptr)

    def at_size(size: int) -> Call:
        shape = *grid_at(size), *block, launch.shared_bytes
        table_for, config, last_stream = arguments.at_size(size), b"", -1

        def call(addresses: Mapping[str, int], stream: int, _loaded: object = function) -> None:
            nonlocal config, last_stream
            with turn:
                if stream != last_stream:
                    config, last_stream = _CONFIG.pack(*shape, stream, *attributes), stream
                failed = start(config, handle, table_for(addresses), None)
            if failed:
                reason = f"the launch failed with {driver.CUresult(failed).name}"
                raise InstanceError(Status.CRASH, reason)

        return call

    return at_size


class _Attribute(ctypes.Structure):
    """Has the layout of CUlaunchAttribute."""

    _fields_ = (("id", ctypes.c_uint64), ("value", ctypes.c_uint32 * 16))


@cache
def _attributes(cluster: int, pdl: bool = False, cooperative: bool = False) -> Any:
    names, listed = driver.CUlaunchAttributeID, list[Any]()
    if cluster > 1:
        listed.append((names.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, (cluster, 1, 1)))
    if pdl:
        listed.append((names.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, (1,)))
    if cooperative:
        listed.append((names.CU_LAUNCH_ATTRIBUTE_COOPERATIVE, (1,)))
    return (_Attribute * len(listed))(*listed)


@lru_cache(1024)
def _holds_cluster(function: Any, block: tuple[int, ...], shared_bytes: int, blocks: int) -> bool:
    """Says whether such a cluster fits, which also depends on how MIG has partitioned the GPU."""
    if blocks > _PORTABLE_CLUSTER:
        allowed = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED
        driver.cuFuncSetAttribute(driver.CUfunction(function.ptr), allowed, 1)
    attributes, clusters = ctypes.addressof(_attributes(blocks)), ctypes.c_int()
    config = _CONFIG.pack(blocks, 1, 1, *block, shared_bytes, 0, attributes, 1)
    failed = _library().cuOccupancyMaxActiveClusters(
        ctypes.byref(clusters), ctypes.c_void_p(function.ptr), config
    )
    return not failed and clusters.value > 0


@lru_cache(16384)  # a program's tensors come back to the same addresses
def encoded_map(description: TensorMap, address: int) -> bytes:
    _, element_bytes, extents, stride_bytes, box, offset, data_type, swizzle, fill = description
    rank, room = len(extents), _Room()
    first = -ctypes.addressof(room) % _MAP_BYTES  # it has to be aligned
    failed = _library().cuTensorMapEncodeTiled(
        ctypes.byref(room, first),
        _UNSIGNED[element_bytes] if data_type is None else data_type,
        rank,
        ctypes.c_void_p(address + offset),
        _LONGS[rank](*extents),
        _LONGS[rank](*stride_bytes, 0),
        _INTS[len(box)](*box) + _UNIT_STEPS,  # an axis that the box lacks has one element
        _UNIT_STEPS,
        _NO_INTERLEAVE,
        _SWIZZLED_WIDTHS.index(box[0] * element_bytes) if swizzle is None else swizzle,
        _PROMOTION_TO_128_BYTES,
        fill,
    )
    if failed:
        raise Unsupported(f"the driver refuses {description}")
    content = room.raw[first : first + _MAP_BYTES]
    # CUTLASS and Triton clear this bit too, or else Blackwell may fault.
    if content[10] & 1 << 5 and _is_small(description) and _is_driver_faulty():
        return content[:10] + bytes([content[10] & ~(1 << 5)]) + content[11:]
    return content


def _is_small(description: TensorMap) -> bool:
    strides = description.element_bytes, *description.stride_bytes
    steps = zip(description.extents, strides, strict=True)
    return 1 + sum([(extent - 1) * stride for extent, stride in steps]) < _SMALL_TENSOR_BYTES


def _is_driver_faulty() -> bool:
    return bool(driver.cuDriverGetVersion()[1] <= _LAST_FAULTY_DRIVER)
