from ckprof.core.op import Op
from ckprof.ops.copy import COPY
from ckprof.ops.sparsity.patches import INSTANCES
from ckprof.ops.sparsity.problem import Compress, Prune

# Edges, then the weights of BERT base and of larger models.
_SIZES = ((4, 16), (132, 208), (3072, 768), (4096, 4096), (14336, 4096))
_BUILTIN = tuple({"m": m, "k": k} for m, k in _SIZES)

OPS = (
    Op("prune", "--m 8192 --k 8192 --algo tile", Prune, INSTANCES, _BUILTIN, (COPY,)),
    Op("compress", "--m 8192 --k 8192 --dtype int8", Compress, INSTANCES, _BUILTIN, (COPY,)),
)
