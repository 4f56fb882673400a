"""The settings with which `support/tiny_models.py` shrinks the configs of transformers."""

VOCABULARY = 64
# The most that a setting may be, by a pattern for its whole name. The first pattern that fits counts.
SIZES = {
    r".*vocab.*|num_embeddings|codebook_size": VOCABULARY,
    r"max_position_embeddings|n_positions|n_ctx|max_seq_len|max_(source|target)_positions": 128,
    r"qk_(rope|nope)_head_dim|rotary_dim": 8,
    r"(.*_)?head_?dim|attention_head_size|kv_channels|d_kv|d_head|dim_head|mamba_d_head|query_pre_attn_scalar": 16,
    r"index(er)?_(n|num)_heads": 32,  # with fewer, many keys would score zero, and chance would choose among them
    r"mamba_n_heads|mamba_num_heads": 4,
    r".*heads(_per_layer)?|n_head|num_query_groups": 2,
    r".*(experts_per_tok(en)?|top_k_experts|moe_topk|moe_k)": 2,
    r"n_group|num_expert_group|topk_group|n_groups|first_k_dense_replace|num_dense_layers|moe_layer_start_index": 1,
    r".*experts|zero_expert_num": 4,
    r".*(intermediate|ffn|mlp_dim|d_ff|dff|dim_ff|d_inner|feed_forward_size|expert_dim).*": 48,
    # These are longer than the sequences on which stagewise tries packing, and shorter than the chats.
    r"index_topk|indexer_budget|sliding_window(_size)?|(attention|keep)_(chunk|window)_size|.*_window_len": 12,
    r"original_max_position_embeddings|floor_scale|log_scaling_n_floor|window_size": 16,
    r".*rank|.*state_size|.*d_state": 8,
    r"(mamba_)?chunk_size": 8,
    r".*(hidden_size|hidden_dim|embed_dim|embedding_(size|dim)|output_dim|projection_dim|proj_dim).*": 32,
    r"d_model|n_embd|emb_dim|lru_width|.*_channels?|codebook_dim|adapter_(in_dim|out_dim|input_size)": 32,
}

_ENCODERS = ("bert", "bert-generation", "big_bird", "camembert", "data2vec-text", "electra", "ernie", "megatron-bert")
_ENCODERS += ("reformer", "rembert", "roberta", "roberta-prelayernorm", "roc_bert", "roformer", "xlm-roberta")
_ENCODERS += ("xlm-roberta-xl", "xmod")
_DRAFTER = {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
# Arguments for a family's config class.
BEFORE_SHRINKING = {
    **{family: {"is_decoder": True} for family in _ENCODERS},
    "xlm": {"causal": True},
    "big_bird": {"is_decoder": True, "attention_type": "original_full"},
    "gemma4_assistant": {"text_config": {"model_type": "gemma4_text", **_DRAFTER}},
}


def _each(names, settings):
    return dict.fromkeys(names, settings)


def _axes(*sections):
    """Divide the rotary frequencies among time, height and width."""
    return {"rope_parameters": {"mrope_section": list(sections)}}


_SLIDING, _FULL, _INDEXED = "sliding_attention", "full_attention", "indexed_attention"
_ROUTED = {"num_experts_per_tok": 2, "n_routed_experts": 4, "n_shared_experts": 1, "n_group": 1, "topk_group": 1}
_SHARING = {"num_hidden_layers": 4, "layer_types": [_SLIDING, _FULL] * 2, "num_kv_shared_layers": 2}
_GEMMA4 = _SHARING | {"per_layer_config": {layer: {"head_dim": 32} for layer in (1, 3)}}
_COMPASS = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
_PICTURES = {"vocabulary_map": {"<image>": 60, "<|extra_200|>": 61, "IMGIMGAZ": 62}}
_HYBRID = {"num_hidden_layers": 3, "layers_block_type": ["hybrid", "linear_attention", "hybrid"]}
_HYBRID |= {"attention_hidden_size": 64, "attention_head_dim": 32}
# By the `model_type` of a config, or of one of its sections.
AFTER_SHRINKING = {
    **_each(("ministral", "hunyuan_v1_dense", "hunyuan_v1_moe"), {"head_dim": 16}),
    **_each(("deepseek_v2", "dots1"), _ROUTED),
    **_each(("gemma4_text", "gemma4_unified_text"), _GEMMA4),
    **_each(("chameleon", "emu3"), _PICTURES),
    **_each(("qwen2_vl_text", "qwen2_5_vl_text", "qwen2_5_omni_text", "paddleocr_vl_text"), _axes(2, 3, 3)),
    **_each(("glm4v_text", "glm_ocr_text", "ernie4_5_vl_moe_text", "cosmos3_edge_text"), _axes(3, 3, 2)),
    **_each(("glm4v_moe_text", "hy_v4_vl_text"), _axes(2, 1, 1)),
    **_each(("molmo2_adapter", "molmo3_adapter"), {"vision_feature_layer": [1, 0]}),
    **_each(("qwen2_5_omni_thinker", "qwen3_omni_moe_thinker"), {"vision_start_token_id": 50}),
    "apertus1p5": {"image_token_offset": 48, "audio_token_offset": 56},
    "apertus1p5_vision_tokenizer": {"codebook_size": 8},
    "wavtokenizer_encoder": {"codebook_size": 8, "num_filters": 2},
    "cohere_compass_text": {"rope_parameters": {_FULL: _COMPASS}},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}, "ffn_config": {"hidden_size": 32}},
    "deepseek_ocr2_text": _ROUTED | {"mlp_layer_types": ["dense", "sparse"]},
    "diffusion_gemma_text": {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 48},
    "dory": {"num_hidden_layers": 6, "layer_types": [_SLIDING, "mlp", _FULL, "mlp", _SLIDING, "mlp"]}
    | dict.fromkeys(("n_input_layers", "n_recurrent_layers", "n_output_layers"), 2),
    "falcon_h1": {"mamba_d_ssm": 64, "mamba_d_head": 16},
    "fast_vlm": {"vision_config": {"model_args": {"embed_dim": 32, "depth": 1}}},
    "gemma3n_audio": {"conf_num_hidden_layers": 1},
    "gemma3n_vision": {"architecture": "test_resnet"},
    "gemma3n_text": _SHARING | {"intermediate_size": [48] * 4, "activation_sparsity_pattern": [0.95, 0.95, 0.0, 0.0]},
    "gemma4_assistant": {"text_config": {"num_kv_shared_layers": 4}},
    "glm5_next_text": {"index_kpool": 2},
    "granite4_vision": {"deepstack_layer_map": [[-1, 0]], "downsample_rate": "1/2", "spatial_target_layers": [1]}
    | {"vision_config": {"hidden_size": 64}},
    "hrm_text": {"num_layers_per_stack": 1, "L_cycles": 1, "L_bp_cycles": [1], "num_hidden_layers": 4},
    "hunyuan_vl_text": {"head_dim": 16} | _axes(2, 2, 2, 2),
    "kolibri1_1": {"num_hidden_layers": 3, "layer_types": [_SLIDING, _INDEXED, _INDEXED], "index_layers": [1]}
    | {"kv_source_layers": [0, 1, 1], "mlp_only_layers": [0], "num_attention_heads": 16},
    "lfm2_moe": {"layer_types": ["conv", _FULL]},
    "mamba2": {"num_heads": 4},
    "mistral4": {"head_dim": 16},
    "mistral_large4_text": {"kv_source_layers": [0, 0, 2]},
    "nemotron": {"num_key_value_heads": 1},
    "qwen4_exp_text": {"indexer_n_heads": 32, "indexer_kv_heads": 1, "indexer_head_dim": 16, "indexer_budget": 12}
    | {"indexer_compress_ratio": 2},
    "reformer": {"axial_pos_embds_dim": [16, 16], "axial_pos_embds": False, "attn_layers": ["local", "local"]},
    "step3p5": {"sliding_window": 12},
    "timm_wrapper": {"architecture": "test_vit", "model_args": {"embed_dim": 32, "depth": 1}},
    "xlstm": {"num_blocks": 2},
    "xmod": {"default_language": "en_XX"},
    "zamba": _HYBRID,
    "zamba2": _HYBRID | {"n_mamba_heads": 4, "mamba_headdim": 16, "hybrid_layer_ids": [0, 2]},
}
