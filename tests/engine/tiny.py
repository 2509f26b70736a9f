"""Tiny checkpoints of real mlx-lm architectures, with random weights and one token a character."""

import dataclasses
import importlib
import json
import string

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten, tree_unflatten
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

from pipeline.engine.drafts import dflash
from pipeline.records import Model
from pipeline.system import hub

TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CONTROLS = ["<|im_start|>", "<|im_end|>"]
WINDOW = 12
SHARED = ["llama", "qwen3", "qwen3_moe", "gpt2", "gemma3_text", "gemma4_text", "gpt_oss"]
SHARED += ["qwen3_5", "lfm2", "mamba2"]
FAMILIES = [*SHARED, "deepseek_v3"]  # which does its own attention


def _same(value, names):
    return dict.fromkeys(names.split(), value)


# Every size that an architecture's config may name. Each takes only the names it knows.
SIZES = {
    **_same(128, "vocab_size num_vocab"),
    **_same(64, "hidden_size n_embd d_model block_dim model_dim hidden_dim dim_model_base"),
    **_same(4, "num_hidden_layers n_layer num_layers n_layers"),
    **_same(2, "num_attention_heads n_head n_heads num_heads swa_num_attention_heads"),
    **_same(1, "num_key_value_heads n_kv_heads swa_num_key_value_heads num_attention_groups"),
    **_same(
        32, "head_dim v_head_dim qk_nope_head_dim qk_rope_head_dim swa_head_dim swa_v_head_dim"
    ),
    **_same(32, "kv_lora_rank q_lora_rank linear_key_head_dim linear_value_head_dim rotary_dim"),
    **_same(64, "intermediate_size moe_intermediate_size shared_expert_intermediate_size n_inner"),
    **_same(
        64, "ffn_hidden_size expert_ffn_hidden_size intermediate_size_mlp ff_intermediate_size"
    ),
    **_same(64, "shared_intermediate_size query_pre_attn_scalar mamba_d_ssm"),
    **_same(4096, "max_position_embeddings n_positions n_ctx model_max_length block_size"),
    **_same(WINDOW, "sliding_window sliding_window_size attention_window_size"),
    **_same(4, "num_experts num_local_experts n_routed_experts moe_num_experts"),
    **_same(2, "num_experts_per_tok moe_topk sliding_window_pattern full_attention_interval"),
    **_same(2, "linear_num_key_heads linear_num_value_heads mamba_num_heads mamba_n_heads"),
    **_same(32, "state_size ssm_state_size mamba_d_state mamba_head_dim mamba_d_head"),
    **_same(1, "n_group topk_group n_groups n_shared_experts num_shared_experts mamba_n_groups"),
    "first_k_dense_replace": 1,
    "rope_theta": 10000.0,
}
# Values for fields that have no default.
REQUIRED = {
    **_same(1e-5, "rms_norm_eps norm_eps layer_norm_epsilon layer_norm_eps layernorm_epsilon"),
    **_same(10000.0, "rotary_emb_base swa_rope_theta"),
    **_same(3, "conv_kernel conv_L_cache linear_conv_kernel_dim mamba_d_conv conv1d_width"),
    **_same(2, "layer_group_size attn_layer_period expert_layer_period mamba_expand"),
    **_same(0.5, "partial_rotary_factor rotary_pct"),
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "mlp_only_layers": [],
    "time_step_limit": [0.0, 100.0],
    "time_step_rank": 4,
    "rope_scaling": None,
    "rope_parameters": {"rope_theta": 10000.0, "rope_type": "default"},
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "hidden_act": "silu",
}
ROPES = _same(REQUIRED["rope_parameters"], "full_attention sliding_attention")
YARN = {"type": "yarn", "factor": 2.0, "original_max_position_embeddings": 64, "rope_theta": 1e4}
SPECIAL = {
    "gpt2": {"num_key_value_heads": 2},
    "lfm2": {"full_attn_idxs": [1, 3]},
    "lfm2_moe": {"full_attn_idxs": [1, 3]},
    "mamba2": {"expand": 1},
    "qwen3_5": {"num_experts": 0},
    "baichuan_m1": {"sliding_window_layers": [0, 2], "conv_window": 2},
    "dbrx": {
        "ffn_config": {"ffn_hidden_size": 64, "moe_num_experts": 4, "moe_top_k": 2},
        "attn_config": {"kv_n_heads": 1, "clip_qkv": 8, "rope_theta": 10000.0},
    },
    "exaone4": {"sliding_window_pattern": None, "sliding_window": None},
    "exaone_moe": {"is_moe_layer": [False, True] * 2},
    "gemma4_text": {"num_kv_shared_layers": 2, "vocab_size_per_layer_input": 128},
    "glm_moe_dsa": {"index_head_dim": 32, "index_n_heads": 2, "index_topk": 16},
    "granitemoehybrid": {
        "layer_types": ["mamba", "attention"] * 2,
        "mamba_d_conv": 3,
        "mamba_expand": 1,
    },
    "llama4_text": {"no_rope_layers": [1, 0] * 2},
    **_same({"rope_parameters": ROPES}, "mellum spark2_5"),
    "mimo_v2_flash": {
        "hybrid_layer_pattern": [0, 1] * 2,
        "moe_layer_freq": [0, 1] * 2,
        "routed_scaling_factor": 1.0,
    },
    "minicpm3": {"rope_scaling": {}},
    "deepseek_v2": {"rope_scaling": YARN},
    **_same({"rope_parameters": YARN | {"llama_4_scaling_beta": 0.1}}, "ministral3 mistral4"),
    "nemotron_h": {"hybrid_override_pattern": "M*-M"},
    "plamo": {"n_shared_head": 2},
    "qwen": {"kv_channels": 32, "num_key_value_heads": 2},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"], "logits_soft_cap": 30.0},
    "step3p5": {"moe_top_k": 2},
}
# Multimodal checkpoints, and the language model inside each.
WRAPS = {
    "qwen2_vl": "qwen2",
    **_same("llama", "pixtral mistral3"),
    **_same("deepseek_v3", "kimi_vl kimi_k25"),
    "qwen3_vl": "qwen3",
    "qwen3_vl_moe": "qwen3_moe",
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "lfm2-vl": "lfm2",
}

# The families that Macs mostly run, with their real head sizes, windows and patterns of layers.
REAL_HEADS = {
    "llama": {"num_hidden_layers": 4, "head_dim": 128, "num_attention_heads": 4},
    "qwen3_5": {
        **{"num_hidden_layers": 4, "full_attention_interval": 4, "linear_conv_kernel_dim": 4},
        **{"head_dim": 256, "num_attention_heads": 4},
        **_same(128, "linear_key_head_dim linear_value_head_dim"),
    },
    "gemma4_text": {
        **{"num_hidden_layers": 10, "num_kv_shared_layers": 5, "sliding_window_pattern": 5},
        **{"head_dim": 256, "global_head_dim": 512, "num_attention_heads": 4},
        **{"sliding_window": 512, "hidden_size_per_layer_input": 32},
    },
    "gpt_oss": {
        "num_hidden_layers": 4,
        "head_dim": 64,
        "num_attention_heads": 8,
        "sliding_window": 128,
    },
}


def real_heads(family, depth=1):
    """`depth` repeats the pattern of layers."""
    return {
        name: x * depth if name.endswith("_layers") else x for name, x in REAL_HEADS[family].items()
    }


def config_of(family, **changes):
    module = importlib.import_module(f"mlx_lm.models.{family}")
    config = {"model_type": family, **SIZES}
    for field in dataclasses.fields(module.ModelArgs):
        required = field.default is field.default_factory is dataclasses.MISSING
        if required and field.name not in config and field.name != "text_config":
            config[field.name] = REQUIRED.get(
                field.name, {bool: False, float: 1.0}.get(field.type, 1)
            )
    if "text_config" in {field.name for field in dataclasses.fields(module.ModelArgs)}:
        inner = config_of(WRAPS[family])[1] if family in WRAPS else config
        config["text_config"] = inner | SPECIAL.get(family, {}) | changes
    return module, config | SPECIAL.get(family, {}) | changes


def build(family, **changes):
    module, config = config_of(family, **changes)
    return module.Model(module.ModelArgs.from_dict(json.loads(json.dumps(config)))), config


def parameters(family):
    return sum(value.size for _, value in tree_flatten(build(family)[0].parameters()))


def randomize(model, seed=0):
    """Weights large enough that a wrong cache changes the answer."""
    mx.random.seed(seed)
    weights = []
    for name, value in tree_flatten(model.parameters()):
        if mx.issubdtype(value.dtype, mx.floating):
            noise = mx.random.normal(value.shape)
            if value.ndim > 1:
                value = noise * 1.2 / value.shape[1 if "conv" in name else -1] ** 0.5
            else:
                value = value + 0.1 * noise
            value = value - 3 if name.endswith("A_log") else value  # so that state lasts
        weights.append((name, value))
    model.update(tree_unflatten(weights))
    return model


def save(folder, model, config):
    folder.mkdir(parents=True, exist_ok=True)
    weights = dict(tree_flatten(model.parameters()))
    if config["model_type"] == "gpt2":  # its checkpoints keep these transposed, and unprefixed
        flipped = ("c_attn.weight", "c_fc.weight", "c_proj.weight")
        weights = {
            name.removeprefix("model."): value.T if name.endswith(flipped) else value
            for name, value in weights.items()
        }
    mx.save_safetensors(str(folder / "model.safetensors"), weights)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def save_tokenizer(folder, extra=(), template=TEMPLATE):
    characters = string.ascii_letters + string.digits + string.punctuation + " \n"
    characters += "".join(chr(0x3B1 + i) for i in range(128 - 96 - len(CONTROLS) - len(extra)))
    tokenizer = Tokenizer(models.BPE({c: i for i, c in enumerate(characters)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex("."), "isolated")
    tokenizer.decoder = decoders.Fuse()
    tokenizer.add_special_tokens([*CONTROLS, *extra])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>"}
    settings |= {"chat_template": template} if template else {}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def checkpoint(folder, family="llama", precision="float32", seed=0, **changes):
    mx.random.seed(seed)  # some layers draw their first values
    model, config = build(family, **changes)
    randomize(model, seed)
    if precision != "float32":
        model.set_dtype(mx.bfloat16)
    if precision == "4bit":
        config["quantization"] = {"group_size": 32, "bits": 4}
        nn.quantize(model, 32, 4, class_predicate=lambda _, m: hasattr(m, "to_quantized"))
    return save_tokenizer(save(folder, model, config))


def dflash_draft(folder, **changes):
    _, config = config_of("qwen3", num_hidden_layers=2, block_size=5, num_target_layers=4)
    config["dflash_config"] = {"target_layer_ids": [0, 2], "mask_token_id": 3}
    config |= {"architectures": [dflash.ARCHITECTURE], **changes}
    module = randomize(dflash.DFlashModel(dflash.DFlashArgs.from_dict(config)))
    return hub.pin(Model(str(save(folder, module, config)))), module
