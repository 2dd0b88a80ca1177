"""Tiny models from transformers, with random weights, and three questions to ask of each."""

import copy

import torch
import transformers

import notebook_harness as nh

DECODER = {"vocab_size": 37, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 32}
WHISPER = {f"{side}_{option}": value for side in ("encoder", "decoder") for option, value in
           {"layers": 1, "attention_heads": 2, "ffn_dim": 24}.items()}  # fmt: skip
TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}

#: By name: the model's class, and its configuration.
CONFIGURATIONS = {
    "Llama": ("LlamaForCausalLM", DECODER | HEADS),
    "Mixtral": ("MixtralForCausalLM", DECODER | HEADS | {"num_local_experts": 4}),
    "Qwen3Moe": (
        "Qwen3MoeForCausalLM",
        DECODER | HEADS | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "head_dim": 4},
    ),
    "Mamba": ("MambaForCausalLM", DECODER | {"state_size": 4}),
    "T5": (
        "T5ForConditionalGeneration",
        {"vocab_size": 37, "d_model": 16, "d_kv": 4, "d_ff": 24, "num_layers": 2, "num_heads": 2},
    ),
    "ViT": ("ViTForImageClassification", DECODER | {"num_attention_heads": 2, "image_size": 8, "patch_size": 4}),
    "Whisper": (
        "WhisperForConditionalGeneration",
        WHISPER
        | TOKENS
        | {"vocab_size": 37, "d_model": 16, "num_mel_bins": 6, "max_source_positions": 5, "max_target_positions": 8},
    ),
}


def build(name, seed, attention="eager"):
    kind, options = CONFIGURATIONS[name]
    model_class = getattr(transformers, kind)
    attention = attention if model_class._supports_sdpa else "eager"
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return model_class(model_class.config_class(**options, attn_implementation=attention)).eval()


def inputs(name, seed):
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(3, 37, (3, 7), generator=generator)
    text = {"input_ids": ids, "attention_mask": (torch.arange(7) < torch.tensor([[7], [7], [5]])).long()}
    if name == "ViT":
        return {"pixel_values": torch.randn(3, 3, 8, 8, generator=generator)}
    if name == "Whisper":
        return {"input_features": torch.randn(3, 6, 10, generator=generator), "decoder_input_ids": ids[:, :4]}
    return text | {"decoder_input_ids": ids[:, :4]} if name == "T5" else text


def layers(name, seed, **options):
    return nh.validate_model(
        build(name, seed, "sdpa" if seed % 2 else "eager"), inputs(name, seed), seed=seed, **options
    )


def fused(name, seed):
    return nh.compare(build(name, seed), build(name, seed, "sdpa"), inputs(name, seed), seed=seed)


def bfloat16(name, seed):
    model = build(name, seed)
    return nh.compare(model, copy.deepcopy(model).bfloat16(), inputs(name, seed), seed=seed)


QUESTIONS = {"layers": layers, "fused": fused, "bfloat16": bfloat16}
