from ckprof.core.op import Op
from ckprof.ops.attention import decode, mma, wgmma
from ckprof.ops.attention.baselines import BASELINES, formula
from ckprof.ops.attention.paged import Decode
from ckprof.ops.attention.problem import Attention
from ckprof.ops.copy import COPY

_PREFILL = (
    {"batch": 128, "heads": 12, "seq": 384, "head_dim": 64},  # BERT
    {"batch": 256, "heads": 16, "seq": 197, "head_dim": 64},  # ViT
    {"batch": 1, "kv_heads": 8, "seq": 333},
    {"batch": 4, "kv_heads": 8, "seq": 2048},
    {"batch": 2, "heads": 16, "kv_heads": 8, "seq": 2048, "head_dim": 256},
)
_DECODING = (
    {"batch": 1, "kv_seq": 1024},
    {"batch": 1, "kv_seq": 32768},
    {"batch": 16, "kv_seq": 2048},
    {"batch": 64, "heads": 28, "kv_heads": 4, "kv_seq": 1024},
)

OPS = (
    Op(
        "attention",
        "--batch 4 --heads 32 --kv-heads 8 --seq 2048 --causal",
        Attention,
        (*wgmma.INSTANCES, *mma.INSTANCES),
        _PREFILL,
        BASELINES,
        formula=formula,
        has_gradient=False,
    ),
    Op(
        "attention-decode", "--batch 16 --kv-seq 2048", Decode, decode.INSTANCES, _DECODING, (COPY,)
    ),
)
