"""Draws configs/models.yaml again: python -m benchmarks.models SEED > configs/models.yaml"""

import random
import sys

MOST_TOKENS, DRAWS, HEAD = 8192, 5, 128
# The hidden size, the MLP's, and the heads for queries and for keys, from each model's config.json.
MODELS = {
    "Llama-3-8B": (4096, 14336, 32, 8),
    "Qwen3-32B": (5120, 25600, 64, 8),
    "Mistral-Small": (5120, 32768, 32, 8),
}


def layers(hidden, mlp, heads, kv_heads):
    """n and k."""
    return {
        "qkv": ((heads + 2 * kv_heads) * HEAD, hidden),
        "output": (hidden, heads * HEAD),
        "gate and up": (2 * mlp, hidden),
        "down": (hidden, mlp),
    }


def main(seed):
    draw = random.Random(seed)
    print(f"# Three models' linear layers, at log-uniform token counts from 1 to {MOST_TOKENS}:")
    print(f"#   python -m benchmarks.models {seed}")
    print("name: models\ndefaults:\n  op: gemm\n  dtype: bf16\n  layout: NT")
    print("  require: {arch: sm_90a, speedup: {cublaslt: 0.88}}\ncases:")
    for model, sizes in MODELS.items():
        for layer, (n, k) in layers(*sizes).items():
            counts = set()
            while len(counts) < DRAWS:
                counts.add(round(MOST_TOKENS ** draw.random()))
            print(f"  - {{name: {model} {layer}, n: {n}, k: {k}, m: {sorted(counts)}}}")


if __name__ == "__main__":
    main(int(sys.argv[1]))
