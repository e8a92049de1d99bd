"""Builds any causal language model of transformers at a tiny size, with random weights."""

import copy
import dataclasses

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

CLASSES, LENGTH = 67, 12
MODELS = set(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values())


def _each(value, names):
    return dict.fromkeys(names.split(), value)


# A configuration gets those of these that it has.
SIZES = {
    **_each(CLASSES, "vocab_size vocab_size_per_layer_input"),
    **_each(32, "hidden_size d_model n_embd emb_dim embedding_size word_embed_proj_dim lru_width"),
    **_each(32, "embedding_dim hidden_size_global"),
    **_each(32, "intermediate_size ffn_dim n_inner d_inner dff decoder_ffn_dim encoder_ffn_dim dim_ff"),
    **_each(32, "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size"),
    **_each(32, "ffn_hidden_size expert_ffn_hidden_size moe_shared_expert_intermediate_size"),
    **_each(32, "intermediate_size_mlp dense_intermediate_size attention_hidden_size"),
    **_each(
        2, "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_decoder_layers"
    ),
    **_each(
        2,
        "num_attention_heads num_key_value_heads n_head n_heads num_heads decoder_attention_heads "
        "encoder_attention_heads linear_num_key_heads linear_num_value_heads linear_num_heads index_n_heads",
    ),
    **_each(16, "head_dim d_head dim_head v_head_dim global_head_dim kv_channels index_head_dim"),
    **_each(16, "kv_lora_rank q_lora_rank linear_key_head_dim linear_value_head_dim linear_head_dim"),
    **_each(8, "qk_rope_head_dim qk_nope_head_dim rotary_dim hidden_size_per_layer_input"),
    **_each(
        4, "num_experts num_local_experts n_routed_experts moe_num_experts mamba_n_heads mamba_num_heads"
    ),
    **_each(2, "num_experts_per_tok moe_k moe_topk"),
    **_each(1, "n_group topk_group first_k_dense_replace mamba_n_groups n_groups"),
    **_each(16, "mamba_d_head mamba_head_dim mamba_d_state ssm_state_size state_size"),
    **_each(8, "chunk_size mamba_chunk_size"),
    **_each(0, "num_kv_shared_layers pad_token_id"),
    **_each(1, "bos_token_id eos_token_id decoder_start_token_id"),
    "is_decoder": True,
    "output_router_logits": True,
    "router_aux_loss_coef": 0.1,
    "use_cache": False,
    # Large logits and a low cap, so that a scale or a softcap that was left out would show.
    "initializer_range": 0.2,
    **_each(2.0, "final_logit_softcapping logits_soft_cap output_logit_soft_cap"),
    **_each(0.7, "logit_scale logits_scaling lm_head_multiplier"),
}
_ROPE = {"rope_type": "default", "rope_theta": 1e4}
_OF_ASSISTANT = {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0, "num_kv_shared_layers": 2}
# By type of model, what the sizes above do not cover or do not suit.
EXCEPTIONS = {
    "big_bird": {"attention_type": "original_full"},
    "blt": {"encoder_hash_byte_group_vocab": 50},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _ROPE | {"mrope_section": [2, 3, 3]}}},
    "dbrx": {
        "attn_config": {"rope_theta": 1e4, "kv_n_heads": 2, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 32, "ffn_hidden_size": 32},
    },
    "deepseek_v4": {"mlp_layer_types": ["hash_moe", "moe"], "o_groups": 2, "num_key_value_heads": 1},
    "dots1": {"n_shared_experts": 1},
    "falcon_h1": {"mamba_d_ssm": 64},
    "flint": {"mlp_only_layers": [0]},
    "gemma4_assistant": {"text_config": SIZES | _OF_ASSISTANT | {"model_type": "gemma4_text"}},
    "git_vision_model": {"image_size": 8, "patch_size": 4},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "kolibri1_1": {"index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "longcat_flash": {"head_dim": 8},
    "mamba2": {"num_heads": 4},
    "mimo_v2_flash": {"num_key_value_heads": 1, "head_dim": 24},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 2, "local_attn_chunk_length": 4}
    | _each(0.0, "hidden_dropout_prob local_attention_probs_dropout_prob"),  # it seeds its own dropout
    "xmod": {"default_language": "en_XX"},
    "zamba": {"layers_block_type": ["hybrid"] * 2, "attention_hidden_size": 64, "use_mamba_kernels": False},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"], "use_mamba_kernels": False},
    "zaya": {"num_experts_per_tok": 1},
}


def _settings(kind):
    fields, own = {field.name for field in dataclasses.fields(kind)}, EXCEPTIONS.get(kind.model_type, {})
    settings = {name: value for name, value in SIZES.items() if name in fields}
    for name in kind.sub_configs.keys() - own.keys():
        if (default := getattr(kind(), name, None)) is not None:
            settings[name] = type(default)(**_settings(type(default)))
    return settings | copy.deepcopy(own)


def build(name, **settings):
    """`name` is that of the class. The model is in training mode."""
    kind = getattr(transformers, name)
    config = kind.config_class(**(_settings(kind.config_class) | settings))
    with torch.device("meta"):
        size = sum(x.numel() for x in kind(copy.deepcopy(config)).parameters())
    assert size < 3e7, f"{name} has {size} parameters"
    torch.manual_seed(0)
    return kind(config).train()


def batch(rows=2, seed=0, device="cpu"):
    """Each sequence ignores another number of its labels."""
    tokens = torch.randint(3, CLASSES, (rows, LENGTH), generator=torch.Generator().manual_seed(seed))
    labels = tokens.masked_fill(torch.arange(LENGTH) < 2 * torch.arange(1, rows + 1)[:, None], -100)
    return {"input_ids": tokens.to(device), "labels": labels.to(device)}


def step(model, **inputs):
    """The outputs and every gradient. Dropout is the same in each call."""
    torch.manual_seed(1)
    model.zero_grad()
    outputs = model(**inputs)
    outputs[0].backward()
    return outputs, {name: x.grad for name, x in model.named_parameters() if x.grad is not None}


def assert_same_gradients(found, wanted, tolerance=2e-5):
    """Some, such as that of a key's bias, are only rounding errors. So the whole gradient sets a floor."""
    assert found.keys() == wanted.keys()
    whole = torch.stack([x.double().norm() for x in wanted.values()]).norm()
    assert whole > 0
    for name, x in wanted.items():
        error = (found[name].double() - x.double()).norm()
        assert error <= tolerance * (x.double().norm() + whole / 100), name


def assert_fused_like(patched, stock, tolerance=2e-5, **inputs):
    (found, gradients), (wanted, stock_gradients) = step(patched, **inputs), step(stock, **inputs)
    assert found.logits is None
    assert [*found.keys()] == [name for name in wanted if name != "logits"]
    torch.testing.assert_close(found.loss.double(), wanted.loss.double(), rtol=tolerance / 10, atol=0)
    assert_same_gradients(gradients, stock_gradients, tolerance)
