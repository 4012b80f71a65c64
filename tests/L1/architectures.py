"""Tiny models of transformers and diffusers, each with a batch. A maker returns the two."""

import functools

import diffusers
import torch
import torch.nn.functional as F
import transformers

MAKERS = {}
VOCABULARY = 64

SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2}
TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
TEXT = SIZES | TOKENS
DECODER = TEXT | {"num_key_value_heads": 1, "head_dim": 16}
EXPERTS = DECODER | {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
TWO_STACKS = {"d_model": 32} | {
    f"{stack}_{size}": value
    for stack in ("encoder", "decoder")
    for size, value in {"layers": 1, "attention_heads": 2, "ffn_dim": 64}.items()
}
T5 = TOKENS | {"d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 2, "num_heads": 2}
T5 |= {"decoder_start_token_id": 0}
RESNET = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]}


def text():
    ids = 3 + (torch.randint(61, (4, 1)) + torch.arange(16)) % 61
    present = torch.arange(16) < torch.tensor([16, 16, 12, 9])[:, None]
    labels = ids.masked_fill(~present, -100)
    return {"input_ids": ids * present, "attention_mask": present.long(), "labels": labels}


def images():
    return {"pixel_values": torch.randn(4, 3, 32, 32), "labels": torch.arange(4) % 2}


def pixels():
    return images() | {"labels": torch.randint(2, (4, 32, 32))}


def boxes():
    def objects():
        return {"class_labels": torch.arange(2), "boxes": 0.2 + 0.4 * torch.rand(2, 4)}

    return images() | {"labels": [objects() for _ in range(4)]}


def waves():
    return {"input_values": torch.randn(2, 400), "labels": torch.randint(3, VOCABULARY, (2, 5))}


def spectra():
    return {"input_features": torch.randn(2, 8, 32), "labels": torch.randint(3, VOCABULARY, (2, 6))}


def pairs():
    inputs = text() | images()
    del inputs["labels"]
    return inputs | {"return_loss": True}


def without_chance(config):
    """Dropout would make the runs differ by more than rounding."""
    for name, value in vars(config).items():
        if isinstance(value, transformers.PreTrainedConfig):
            without_chance(value)
        elif isinstance(value, float) and ("drop" in name or "jitter" in name):
            setattr(config, name, 0.0)
    return config


def add(name, task, batch, sizes, **options):
    def make():
        config = transformers.AutoConfig.for_model(name.split()[0], **sizes | options)
        return getattr(transformers, f"AutoModel{task}").from_config(
            without_chance(config)
        ), batch()

    MAKERS[name] = make


def decoder(name, sizes=DECODER, **options):
    add(name, "ForCausalLM", text, sizes, **options)


# ---- encoders ----
add("bert", "ForMaskedLM", text, TEXT)
add("deberta-v2", "ForMaskedLM", text, TEXT, relative_attention=True, pos_att_type=["p2c", "c2p"])
add("modernbert", "ForMaskedLM", text, TEXT, cls_token_id=1, sep_token_id=2, local_attention=8)
add("longformer", "ForMaskedLM", text, TEXT, attention_window=4)
add("fnet", "ForMaskedLM", lambda: {k: v for k, v in text().items() if "mask" not in k}, TEXT)

# ---- decoders ----
decoder("gpt2", TOKENS, n_embd=32, n_layer=2, n_head=2)
decoder("llama")
decoder("gemma2", sliding_window=8, attn_implementation="eager")
decoder("gpt_neox", TEXT)
decoder("bloom", TOKENS, hidden_size=32, n_layer=2, n_head=2)
decoder("opt", TEXT, ffn_dim=64, word_embed_proj_dim=32)
decoder("gptj", TOKENS, n_embd=32, n_layer=2, n_head=2, rotary_dim=8)

# ---- both ----
add("t5", "ForSeq2SeqLM", text, T5)
add("bart", "ForSeq2SeqLM", text, TOKENS | TWO_STACKS)

# ---- mixtures of experts ----
decoder("mixtral", EXPERTS, num_local_experts=4, output_router_logits=True)
decoder("qwen2_moe", EXPERTS, num_experts=4, shared_expert_intermediate_size=32)
decoder("gpt_oss", EXPERTS, num_local_experts=4, sliding_window=8)
decoder(
    "deepseek_v3",
    TEXT | {"num_key_value_heads": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    n_routed_experts=4,
    n_group=1,
    topk_group=1,
    first_k_dense_replace=1,
    q_lora_rank=16,
    kv_lora_rank=16,
    v_head_dim=16,
    qk_rope_head_dim=8,
    qk_nope_head_dim=8,
)
add(
    "switch_transformers",
    "ForSeq2SeqLM",
    text,
    T5 | {"num_decoder_layers": 2, "num_experts": 2},
    num_sparse_encoder_layers=1,
    num_sparse_decoder_layers=1,
)

# ---- state-space and recurrent models ----
STATES = TOKENS | {"hidden_size": 32, "num_hidden_layers": 2}
decoder("mamba", STATES, state_size=4)
decoder("mamba2", STATES, state_size=4, num_heads=4, head_dim=16, n_groups=1, chunk_size=8)
decoder("rwkv", STATES, context_length=32)
decoder(
    "jamba",
    DECODER | {"num_experts": 2, "mamba_d_state": 4, "use_mamba_kernels": False},
    attn_layer_period=2,
    attn_layer_offset=1,
)
decoder(
    "qwen3_next",
    EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 32},
    layer_types=["linear_attention", "full_attention"],
    linear_num_key_heads=2,
    linear_num_value_heads=2,
    linear_key_head_dim=8,
    linear_value_head_dim=8,
)

# ---- speech ----
WAVES = TEXT | {"conv_dim": [16, 16], "conv_stride": [4, 4], "conv_kernel": [8, 8]}
WAVES |= {"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2, "mask_time_prob": 0.0}
add("wav2vec2", "ForCTC", waves, WAVES)
add("wavlm", "ForCTC", waves, WAVES)
add("wav2vec2-conformer", "ForCTC", waves, WAVES, conv_depthwise_kernel_size=3)
add(
    "whisper",
    "ForSpeechSeq2Seq",
    spectra,
    TOKENS | TWO_STACKS | {"num_mel_bins": 8, "max_source_positions": 16},
    decoder_start_token_id=1,
    begin_suppress_tokens=None,
)

# ---- vision and detection ----
PATCHES = SIZES | {"image_size": 32, "patch_size": 8}
add("vit", "ForImageClassification", images, PATCHES)
add("resnet", "ForImageClassification", images, RESNET)
add(
    "convnext",
    "ForImageClassification",
    images,
    {"hidden_sizes": [8, 16]},
    depths=[1, 1],
    num_stages=2,
)
add(
    "swin",
    "ForImageClassification",
    images,
    {"image_size": 32, "embed_dim": 16, "window_size": 4},
    depths=[2, 1],
    num_heads=[2, 2],
)
add("clip", "", pairs, {"projection_dim": 16}, text_config=TEXT, vision_config=PATCHES)
add(
    "segformer",
    "ForSemanticSegmentation",
    pixels,
    {"decoder_hidden_size": 16},
    hidden_sizes=[8, 8, 16, 16],
    depths=[1] * 4,
    num_attention_heads=[1] * 4,
)
DETECTOR = TWO_STACKS | {"num_queries": 4}
BACKBONE = RESNET | {"model_type": "resnet", "out_features": ["stage1", "stage2"]}
add("detr", "ForObjectDetection", boxes, DETECTOR, backbone_config=BACKBONE)
add(
    "deformable_detr",
    "ForObjectDetection",
    boxes,
    DETECTOR,
    backbone_config=BACKBONE,
    num_feature_levels=2,
    decoder_layers=2,
)
add("yolos", "ForObjectDetection", boxes, PATCHES, image_size=[32, 32], num_detection_tokens=4)


# ---- diffusion ----


def denoiser(name, kind, sizes, **inputs):
    """`inputs` are tensors, or the shapes of random ones. The first is the noisy sample."""

    def make():
        model = getattr(diffusers, kind)(**sizes)
        batch = {k: torch.randn(v) if isinstance(v, tuple) else v for k, v in inputs.items()}
        return model, batch

    MAKERS[name] = make


TIMES = torch.tensor([998.3897, 41.27])
UNET = {"block_out_channels": (8, 16), "layers_per_block": 1, "norm_num_groups": 4}
HEADS = {"num_attention_heads": 2, "attention_head_dim": 12, "num_layers": 1}
denoiser(
    "unet",
    "UNet2DConditionModel",
    UNET
    | {"cross_attention_dim": 8, "attention_head_dim": 2}
    | {"down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D")}
    | {"up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D")},
    sample=(2, 4, 8, 8),
    timestep=TIMES,
    encoder_hidden_states=(2, 4, 8),
)
denoiser(
    "fourier unet",
    "UNet2DModel",
    UNET
    | {"time_embedding_type": "fourier", "add_attention": False}
    | {"down_block_types": ("DownBlock2D",) * 2, "up_block_types": ("UpBlock2D",) * 2},
    sample=(2, 3, 8, 8),
    timestep=torch.tensor([0.05, 3.7]),
)
denoiser(
    "vae",
    "AutoencoderKL",
    UNET
    | {"down_block_types": ("DownEncoderBlock2D",) * 2}
    | {"up_block_types": ("UpDecoderBlock2D",) * 2},
    sample=(2, 3, 8, 8),
)
denoiser(
    "dit",
    "DiTTransformer2DModel",
    HEADS | {"sample_size": 8, "num_embeds_ada_norm": 1000},
    hidden_states=(2, 4, 8, 8),
    timestep=TIMES,
    class_labels=torch.arange(2),
)
denoiser(
    "flux",
    "FluxTransformer2DModel",
    HEADS
    | {"num_single_layers": 1, "in_channels": 4, "axes_dims_rope": (4, 4, 4)}
    | {"joint_attention_dim": 8, "pooled_projection_dim": 8},
    hidden_states=(2, 16, 4),
    encoder_hidden_states=(2, 4, 8),
    pooled_projections=(2, 8),
    timestep=TIMES / 1000,
    img_ids=torch.arange(48.0).view(16, 3),
    txt_ids=torch.zeros(4, 3),
)
denoiser(
    "wan",
    "WanTransformer3DModel",
    HEADS
    | {"in_channels": 4, "out_channels": 4, "text_dim": 8, "freq_dim": 16, "ffn_dim": 32}
    | {"rope_max_seq_len": 8},
    hidden_states=(2, 4, 2, 8, 8),
    timestep=TIMES,
    encoder_hidden_states=(2, 4, 8),
)


@functools.cache
def built(name):
    """To be copied before it is used."""
    torch.manual_seed(0)
    model, batch = MAKERS[name]()
    return model.train(), batch


def loss_of(model, batch):
    output = model(**batch)
    if isinstance(model, diffusers.ModelMixin):
        return F.mse_loss(output.sample.float(), next(iter(batch.values())))
    return output.loss
