"""Whole models, eager and under both compilers: python examples/torch_models.py [bert] [llama]

It needs a GPU and `transformers`. The weights are random, so nothing is downloaded.
"""

import copy
import random
import statistics
import sys
import time

import torch
import transformers

import ckprof.torch

LLAMA_3_2_1B = transformers.LlamaConfig(
    hidden_size=2048,
    intermediate_size=8192,
    num_hidden_layers=16,
    num_attention_heads=32,
    num_key_value_heads=8,
    vocab_size=128256,
    rms_norm_eps=1e-5,
    tie_word_embeddings=True,
    use_cache=False,
)
GRAPHS = "reduce-overhead"
# The class, its configuration and type, and each batch x sequence with torch.compile's mode.
MODELS = {
    "bert": (transformers.BertModel, transformers.BertConfig(), torch.float16, {(128, 384): None}),
    "llama": (
        transformers.LlamaForCausalLM,
        LLAMA_3_2_1B,
        torch.bfloat16,
        {(8, 1024): None, (1, 16): GRAPHS, (1, 333): GRAPHS, (1, 2000): GRAPHS},
    ),
}
ROUNDS, CALLS = 15, 3


def milliseconds(form, inputs: dict) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    time.sleep(0.05)  # so that no form inherits another's heat
    form(**inputs)
    start.record()
    for _ in range(CALLS):
        form(**inputs)
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / CALLS


def compare(model: torch.nn.Module, inputs: dict, mode: str | None) -> None:
    torch.compiler.reset()
    forms = {
        "eager": model,
        "torch.compile": torch.compile(model, mode=mode, dynamic=False),
        # backend="ckprof" is the same, where ckprof is installed.
        "ckprof": torch.compile(model, mode=mode, dynamic=False, backend=ckprof.torch.backend),
    }
    truth = copy.deepcopy(model).float()(**inputs)[0]
    firsts, errors = {}, {}
    for name, form in forms.items():
        began = time.perf_counter()
        form(**inputs)
        firsts[name] = time.perf_counter() - began
        form(**inputs)  # which records a CUDA graph; the next call replays it
        errors[name] = float((form(**inputs)[0] - truth).norm() / truth.norm())

    times = {name: [] for name in forms}
    for _ in range(ROUNDS):
        for name in random.sample(list(forms), len(forms)):
            times[name].append(milliseconds(forms[name], inputs))
    medians = {name: statistics.median(each) for name, each in times.items()}
    ckprof.torch.report()
    for name, median in medians.items():
        print(
            f"{name:14}{median:8.3f} ms, {median / medians['ckprof']:.3f} times ckprof's; "
            f"off fp32 by {errors[name]:.2e}; first call {firsts[name]:.0f} s"
        )


@torch.no_grad()
def main(names: list[str]) -> None:
    torch.manual_seed(0)
    for name in names:
        kind, config, dtype, batches = MODELS[name]
        with torch.device("cuda"):
            model = kind(config).to(dtype).eval()
        for shape, mode in batches.items():
            print(f"\n{name}, {shape[0]}x{shape[1]} tokens, {mode or 'no CUDA graphs'}")
            tokens = torch.randint(config.vocab_size, shape, device="cuda")
            compare(model, {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}, mode)


if __name__ == "__main__":
    main(sys.argv[1:] or list(MODELS))
