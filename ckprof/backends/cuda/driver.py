"""What is asked of the driver itself: whether there is a GPU, launches, and tensor maps."""

import ctypes
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import TypeAlias

from cuda.bindings import driver

from ckprof.backends import nvrtc
from ckprof.core.errors import InstanceError, MachineError, Status
from ckprof.core.plan import Launch, TensorMap

# A driver runs what any compiler of its own major release makes.
_LEAST_DRIVERS = {12: 525, 13: 580}

Starter: TypeAlias = Callable[[int, int], None]  # takes the pointers to the arguments, and a stream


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
    needed = int(nvrtc.version().split(".")[0])
    if driver.cuDriverGetVersion()[1] < 1000 * needed:
        raise MachineError(
            f"the driver is for CUDA {version()}, and the installed packages are for {needed}.0; "
            f"install driver {_LEAST_DRIVERS.get(needed, 'of that release')} or later, or the "
            "packages for CUDA 12 (docs/install.md), or use --backend emulator"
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


def starter(function: int, launch: Launch) -> Starter:
    cluster, overlap = driver.CUlaunchAttribute(), driver.CUlaunchAttribute()
    names = driver.CUlaunchAttributeID
    cluster.id = names.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    blocks = cluster.value.clusterDim
    blocks.x, blocks.y, blocks.z = launch.cluster, 1, 1
    overlap.id = names.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    overlap.value.programmaticStreamSerializationAllowed = 1
    attributes = [cluster] * (launch.cluster > 1) + [overlap] * launch.pdl
    config, handle = driver.CUlaunchConfig(), driver.CUfunction(function)
    config.gridDimX, config.gridDimY, config.gridDimZ = (*launch.grid, 1, 1)[:3]
    config.blockDimX, config.blockDimY, config.blockDimZ = (*launch.block, 1, 1)[:3]
    config.sharedMemBytes = launch.shared_bytes
    config.attrs, config.numAttrs = attributes, len(attributes)
    last_stream = 0

    def start(arguments: int, stream: int) -> None:
        nonlocal last_stream
        if stream != last_stream:
            config.hStream = last_stream = stream
        (failed,) = driver.cuLaunchKernelEx(config, handle, arguments, 0)
        if failed:
            raise InstanceError(Status.CRASH, f"the launch failed with {failed.name}")

    return start


@lru_cache(256)
def encode_tensor_maps(description: TensorMap, addresses: tuple[int, ...]) -> bytes:
    return b"".join(map(tensor_map_encoder(description, addresses[0]), addresses))


def tensor_map_encoder(description: TensorMap, any_address: int) -> Callable[[int], bytes]:
    element = f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * description.element_bytes}"
    width = description.box[0] * description.element_bytes
    swizzle = "CU_TENSOR_MAP_SWIZZLE_" + ("NONE" if width == 16 else f"{width}B")
    result, encoded = driver.cuTensorMapEncodeTiled(
        getattr(driver.CUtensorMapDataType, element),
        3,
        any_address,
        [driver.cuuint64_t(extent) for extent in description.extents],
        [driver.cuuint64_t(stride) for stride in description.stride_bytes],
        [driver.cuuint32_t(extent) for extent in (*description.box, 1)],
        [driver.cuuint32_t(1)] * 3,
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(driver.CUtensorMapSwizzle, swizzle),
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )

    def encode(address: int) -> bytes:
        if result or driver.cuTensorMapReplaceAddress(encoded, address)[0]:
            raise InstanceError(Status.UNSUPPORTED, f"the driver refuses {description}")
        return ctypes.string_at(encoded.getPtr(), 128)

    return encode
