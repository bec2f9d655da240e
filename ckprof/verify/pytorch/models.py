"""Holds what the reference's process and a candidate's both do with PyTorch."""

import copy
import pickle
import random
from collections.abc import Sequence
from types import CellType, FunctionType
from typing import Any

import numpy as np
import torch

from ckprof.core.errors import MachineError, UsageError
from ckprof.core.settings import Settings
from ckprof.verify.pytorch.inputs import Shaper

VERSION = str(torch.__version__)

TYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
_NAMES = {dtype: name for name, dtype in TYPES.items()} | {torch.float64: "fp64"}


def device_for(settings: Settings, *, emulated: bool) -> Any:
    """Makes the chosen GPU this process's own, turns gradients off, and returns the device."""
    torch.set_grad_enabled(False)
    if emulated:
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise MachineError("this PyTorch was built without CUDA; use --backend emulator")
    torch.cuda.set_device(settings.device)
    return torch.device("cuda", settings.device)


def seed_all(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)


def allow_tf32(allowed: bool) -> None:
    """Sets it for both convolutions and GEMMs, whose defaults differ."""
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = allowed


def generators() -> list[Any]:
    """Returns the state of every generator that `seed_all` seeds."""
    on_gpu = [torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else []
    states = [state.numpy().tobytes() for state in (torch.get_rng_state(), *on_gpu)]
    return [*states, random.getstate(), pickle.dumps(np.random.get_state())]


def built(
    module: Any, names: tuple[str, str], init_inputs: Sequence[Any], seed: int, shaper: Shaper
) -> Any:
    """Builds the model, with its weights drawn on the host. `names` are its class and function."""
    model_class, function = (getattr(module, name, None) for name in names)
    if model_class is None and function is None:
        raise UsageError(f"it defines neither {names[0]} nor {names[1]}")
    seed_all(seed)
    model: Any = model_class(*init_inputs) if model_class else function
    if isinstance(model, torch.nn.Module):
        model = model.to(device=shaper.device, dtype=shaper.dtype)
    return model


def copied(model: Any) -> Any:
    """Returns a deep copy. A lambda among its attributes then uses the copy's own layers."""
    copies: dict[int, Any] = {}
    model = copy.deepcopy(model, copies)
    for attributes in (vars(module) for module in model.modules()):
        for name, value in attributes.items():
            if isinstance(value, FunctionType) and value.__closure__:
                contents = (cell.cell_contents for cell in value.__closure__)
                cells = tuple(CellType(copies.get(id(each), each)) for each in contents)
                code, scope, defaults = value.__code__, value.__globals__, value.__defaults__
                attributes[name] = FunctionType(code, scope, None, defaults, cells)
                attributes[name].__kwdefaults__ = value.__kwdefaults__
    return model


def described(dtype: Any, shape: Sequence[int]) -> str:
    name = _NAMES.get(dtype, str(dtype).removeprefix("torch."))
    return f"{name}[{','.join(map(str, shape))}]"
