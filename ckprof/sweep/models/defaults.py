"""Says what a missing key means, as each model's config class in `transformers` has it."""

from typing import Any

_SIZES = "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads"
_MIXTURE = "n_routed_experts", "num_experts_per_tok", "moe_intermediate_size"
_BIASED = {"hidden_act": "gelu", "attention_bias": True, "mlp_bias": True}
_LATENT = {"q_lora_rank": 1536, "kv_lora_rank": 512, "v_head_dim": 128}
_LATENT |= {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64}


def _model(blocks: int, sizes: tuple[int, ...], *mixture: int, **more: Any) -> dict[str, Any]:
    given = *zip(_SIZES, sizes, strict=False), *zip(_MIXTURE, mixture, strict=False)
    return dict(given, num_hidden_layers=blocks, **more)


# Of the norms. Any other model has 1e-6.
EPSILONS = dict.fromkeys(["mixtral", "olmoe", "phi3", "gpt_oss", "gpt2"], 1e-5)
EPSILONS |= dict.fromkeys(["bert", "roberta", "vit"], 1e-12)
# Its activation outranks a stale `hidden_act: gelu`.
_GEMMA = _model(26, (2304, 9216, 8, 4), head_dim=256, activation_function="gelu_pytorch_tanh")
_GEMMA |= {"sliding_window": 4096, "query_pre_attn_scalar": 256}
_ENCODER = _model(12, (768, 3072, 12), **_BIASED)
DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": _model(32, (4096, 11008, 32)),
    "mistral": _model(32, (4096, 14336, 32, 8), sliding_window=4096),
    "mixtral": _model(32, (4096, 14336, 32, 8), 8, 2),
    "olmoe": _model(16, (2048, 2048, 16), 64, 8),
    "phi3": _model(32, (3072, 8192, 32)),
    "qwen2": _model(32, (4096, 22016, 32, 32), qkv_bias=True),
    "qwen2_moe": _model(24, (2048, 5632, 16, 16), 60, 4, 1408, qkv_bias=True)
    | {"shared_expert_intermediate_size": 5632},
    "qwen3": _model(32, (4096, 22016, 32, 32), head_dim=128),
    "qwen3_moe": _model(24, (2048, 6144, 32, 4), 128, 8, 768),
    "deepseek_v3": _model(61, (7168, 18432, 128, 128), 256, 8, 2048, **_LATENT)
    | {"n_shared_experts": 1, "first_k_dense_replace": 3},
    "gpt_oss": _model(36, (2880, 2880, 64, 8), 128, 4, head_dim=64, attention_bias=True)
    | {"vocab_size": 201088, "sliding_window": 128},
    "gemma2": _GEMMA | {"vocab_size": 256000, "attn_logit_softcapping": 50.0},
    "gemma3": _GEMMA | {"vocab_size": 262208},
    "gemma3_text": _GEMMA | {"vocab_size": 262208},
    "gpt2": _BIASED | {"n_embd": 768, "n_head": 12, "n_layer": 12, "hidden_act": "gelu_new"},
    "bert": _ENCODER,
    "roberta": _ENCODER,
    "vit": _ENCODER,
}
