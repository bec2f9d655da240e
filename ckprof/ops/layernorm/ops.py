from ckprof.core.op import Op
from ckprof.ops.copy import COPY
from ckprof.ops.layernorm.layernorm import INSTANCES
from ckprof.ops.layernorm.problem import Layernorm

_SIZES = ((1, 1), (25, 16), (39, 777), (100, 200), (1024, 1024), (12288, 2048), (4096, 8192))
_BUILTIN = tuple({"m": m, "n": n} for m, n in _SIZES)

OPS = (Op("layernorm", "--m 32768 --n 4096 --dtype bf16", Layernorm, INSTANCES, _BUILTIN, (COPY,)),)
