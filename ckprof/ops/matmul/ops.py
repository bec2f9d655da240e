from functools import partial
from typing import Any

from ckprof.core.op import Generator, Op
from ckprof.ops.matmul import offer
from ckprof.ops.matmul.baselines import pytorch
from ckprof.ops.matmul.baselines.composite import GATED_BASELINES
from ckprof.ops.matmul.baselines.variants import BASELINES, SPARSE_BASELINES
from ckprof.ops.matmul.mma import few_rows
from ckprof.ops.matmul.mma import four_bit as mma4
from ckprof.ops.matmul.mma import instance as mma
from ckprof.ops.matmul.problems.dense import Gemm, GemmFastGelu
from ckprof.ops.matmul.problems.gated import GemmGated
from ckprof.ops.matmul.problems.grouped import GroupedGemm
from ckprof.ops.matmul.problems.sparse import Spmm
from ckprof.ops.matmul.simt import instance as simt
from ckprof.ops.matmul.wgmma import four_bit as wgmma4
from ckprof.ops.matmul.wgmma import space as wgmma

_FOUR_BIT = (*wgmma4.INSTANCES, *mma4.INSTANCES, *few_rows.INSTANCES)
_INSTANCES = (*wgmma.INSTANCES, *mma.INSTANCES, *simt.INSTANCES, *_FOUR_BIT)
_ONE_LAUNCH = (i for i in wgmma.INSTANCES if not (i.two_pass or i.repack))
_COMPOSITE_INSTANCES = (*_ONE_LAUNCH, *mma.INSTANCES, *simt.GATED_INSTANCES, *_FOUR_BIT)
_GENERATOR = Generator(offer.fitting, offer.named)
_SPARSE_INSTANCES = (*wgmma.SPARSE_INSTANCES, *mma.SPARSE_INSTANCES, *simt.SPARSE_INSTANCES)

# The projections and feed-forward layers of BERT base and large, for 1 and 64 sequences of 384.
_BERT = tuple(
    {"m": m, "n": n, "k": k}
    for m in (384, 24576)
    for hidden in (768, 1024)
    for n, k in ((hidden, hidden), (hidden, 3 * hidden), (hidden, 4 * hidden), (4 * hidden, hidden))
)
_SPARSE_SIZES = tuple(
    {"m": m, "n": n, "k": k}
    for m, n, k in ((128,) * 3, (1024,) * 3, (4096,) * 3, (3072, 49152, 768), (4096, 512, 4096))
)
# The MLPs of Llama-3-8B and Llama-3.2-1B, and the experts of Qwen3-30B-A3B.
_MLPS = ({"m": 16}, {"m": 512}, {"m": 2000, "n": 8192, "k": 2048})
_EXPERTS = ({"m": 512}, {"m": 32768}, {"m": 32768, "n": 2048, "k": 768})


_op = partial(Op[Any], generator=_GENERATOR)
_dense = partial(_op, instances=_INSTANCES, builtin=_BERT, baselines=BASELINES)
_grouped = partial(_op, formula=pytorch.grouped, has_gradient=False)
_GATED = GemmGated, _COMPOSITE_INSTANCES, _MLPS, GATED_BASELINES
_GROUPED = GroupedGemm, _COMPOSITE_INSTANCES, _EXPERTS, pytorch.GROUPED_BASELINES
_SPARSE = Spmm, _SPARSE_INSTANCES, _SPARSE_SIZES, SPARSE_BASELINES
OPS = (
    _dense("gemm", "--m 4096 --n 4096 --k 4096 --layout NT", Gemm, formula=pytorch.dense),
    _dense("gemm-fastgelu", "--m 49152 --n 3072", GemmFastGelu, formula=pytorch.dense),
    _op("gemm-gated", "--m 512 --n 14336 --k 4096", *_GATED, formula=pytorch.gated),
    _grouped("grouped-gemm", "--groups 8 --m 2048 --routing skewed", *_GROUPED),
    Op[Any]("spmm", "--m 4096 --n 4096 --k 4096 --bias --activation gelu", *_SPARSE),
)
