"""What is asked of the driver itself: whether there is a GPU, and tensor maps."""

import ctypes
from functools import lru_cache
from pathlib import Path

from cuda.bindings import driver

from ckprof.core.errors import InstanceError, MachineError, Status
from ckprof.core.plan import TensorMap

_LEAST_VERSION = 13000


def why_no_gpu() -> str | None:
    """A GPU that is there but unusable is an error: emulating instead would hide it."""
    try:
        (result,) = driver.cuInit(0)
    except RuntimeError:
        result = driver.CUresult.CUDA_ERROR_STUB_LIBRARY
    if result == driver.CUresult.CUDA_ERROR_NO_DEVICE:
        return "the driver sees none"
    if result == driver.CUresult.CUDA_ERROR_STUB_LIBRARY and not any(Path("/dev").glob("nvidia?")):
        return "no NVIDIA driver is installed"
    if result:
        raise MachineError(
            f"the NVIDIA driver did not start ({result.name}); "
            "see what nvidia-smi says, or use --backend emulator"
        )
    if driver.cuDriverGetVersion()[1] < _LEAST_VERSION:
        raise MachineError(
            f"the driver is for CUDA {version()}, and ckprof needs 13.0; "
            "install driver 580 or later, or use --backend emulator"
        )
    return None


def count_gpus() -> int:
    return 0 if why_no_gpu() else int(driver.cuDeviceGetCount()[1])


def uuid(index: int) -> str:
    return bytes(driver.cuDeviceGetUuid(driver.cuDeviceGet(index)[1])[1].bytes).hex()


def version() -> str:
    major, rest = divmod(driver.cuDriverGetVersion()[1], 1000)
    return f"{major}.{rest // 10}"


def allow_large_clusters(function: int) -> None:
    attribute = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED
    if driver.cuFuncSetAttribute(function, attribute, 1)[0]:
        raise InstanceError(Status.UNSUPPORTED, "this GPU takes no cluster of more than 8 blocks")


@lru_cache(256)
def encode_tensor_maps(description: TensorMap, addresses: tuple[int, ...]) -> bytes:
    element = f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * description.element_bytes}"
    width = description.box[0] * description.element_bytes
    swizzle = "CU_TENSOR_MAP_SWIZZLE_" + ("NONE" if width == 16 else f"{width}B")
    result, encoded = driver.cuTensorMapEncodeTiled(
        getattr(driver.CUtensorMapDataType, element),
        3,
        addresses[0],
        [driver.cuuint64_t(extent) for extent in description.extents],
        [driver.cuuint64_t(stride) for stride in description.stride_bytes],
        [driver.cuuint32_t(extent) for extent in (*description.box, 1)],
        [driver.cuuint32_t(1)] * 3,
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(driver.CUtensorMapSwizzle, swizzle),
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    maps = []
    for address in addresses:
        if result or driver.cuTensorMapReplaceAddress(encoded, address)[0]:
            raise InstanceError(Status.UNSUPPORTED, f"the driver refuses {description}")
        maps.append(ctypes.string_at(encoded.getPtr(), 128))
    return b"".join(maps)
