from ckprof.core.op import Generator, Op
from ckprof.ops.matmul.baselines.variants import BASELINES, SPARSE_BASELINES
from ckprof.ops.matmul.mma import instance as mma
from ckprof.ops.matmul.problems.dense import Gemm, GemmFastGelu
from ckprof.ops.matmul.problems.sparse import Spmm
from ckprof.ops.matmul.simt import instance as simt
from ckprof.ops.matmul.wgmma import space as wgmma
from ckprof.ops.matmul.wgmma.instance import Wgmma

_INSTANCES = (*wgmma.INSTANCES, *mma.INSTANCES, *simt.INSTANCES)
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


def _dense(name: str, example: str, problem: type[Gemm]) -> Op[Gemm]:
    generator = Generator(wgmma.fitting, Wgmma.named)
    return Op(name, example, problem, _INSTANCES, _BERT, BASELINES, generator=generator)


OPS = (
    _dense("gemm", "--m 4096 --n 4096 --k 4096 --layout NT", Gemm),
    _dense("gemm-fastgelu", "--m 49152 --n 3072", GemmFastGelu),
    Op(
        "spmm",
        "--m 4096 --n 4096 --k 4096 --bias --activation gelu",
        Spmm,
        _SPARSE_INSTANCES,
        _SPARSE_SIZES,
        SPARSE_BASELINES,
    ),
)
