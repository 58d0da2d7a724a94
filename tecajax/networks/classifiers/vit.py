"""The Vision Transformer, with timm's structure. DeiT without distillation is the same network.

Reference: Dosovitskiy et al., "An Image is Worth 16x16 Words", ICLR 2021.
"""

import functools
import math
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from tecajax.errors import InputError
from tecajax.kernels.fusion import prevent_fusion
from tecajax.kernels.transformer import compute_attention, gelu
from tecajax.networks.publisher_config import ConfigRules, ConfigSchema, ConfigSection
from tecajax.networks.registry import NetworkFamily, register_family
from tecajax.networks.state_dict import (
    IMAGENET_GEOMETRY,
    IMAGENET_NORMALIZATION,
    ConvertedNetwork,
    Renames,
    StateDict,
    TensorSource,
    TorchNaming,
)

_small_normal = nn.initializers.truncated_normal(0.02)
_Dense = functools.partial(nn.Dense, kernel_init=_small_normal)
_LayerNorm = functools.partial(nn.LayerNorm, use_fast_variance=False)


class Patches(nn.Module):
    """A convolution whose stride is its size, as one matrix product."""

    width: int
    size: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        batch_size, height, width, channels = x.shape
        kernel = self.param("kernel", _small_normal, (self.size, self.size, channels, self.width))
        grid = x.reshape(batch_size, height // self.size, self.size, width // self.size, -1)
        patches = grid.swapaxes(2, 3).reshape(batch_size, -1, self.size**2 * channels)
        bias = self.param("bias", nn.initializers.zeros, (self.width,))
        return patches @ kernel.reshape(-1, self.width).astype(x.dtype) + bias


class Block(nn.Module):
    """A pre-norm transformer block."""

    heads: int
    mlp_width: int
    epsilon: float

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        batch_size, token_count, width = x.shape
        qkv = _Dense(3 * width, name="qkv")(_LayerNorm(self.epsilon, name="norm1")(x))
        qkv = qkv.reshape(batch_size, token_count, 3, self.heads, -1)
        query, key, value = qkv.transpose(2, 0, 3, 1, 4)
        attended = compute_attention(query * query.shape[-1] ** -0.5, key, value)
        x = prevent_fusion(x + _Dense(width, name="proj")(attended.swapaxes(1, 2).reshape(x.shape)))
        hidden = _Dense(self.mlp_width, name="fc1")(_LayerNorm(self.epsilon, name="norm2")(x))
        return prevent_fusion(x + _Dense(width, name="fc2")(gelu(hidden)))


class ViT(nn.Module):
    """Maps normalised NHWC images of one size to logits. Its blocks are `block0`, `block1`, ...

    Attributes:
      width: The width of each token, a multiple of `heads`.
      heads: The number of attention heads.
      mlp_width: The width of each block's hidden layer.
      depth: The number of blocks.
      patch_size: The height and width of a patch, in pixels.
      image_size: The height and width of the input, a multiple of `patch_size`.
      num_classes: The number of logits.
      epsilon: The epsilon of every LayerNorm.
    """

    width: int
    heads: int
    mlp_width: int
    depth: int = 12
    patch_size: int = 16
    image_size: int = 224
    num_classes: int = 1000
    epsilon: float = 1e-6

    @property
    def fixed_input_size(self) -> int:
        return self.image_size

    @property
    def top_modules(self) -> tuple[str, ...]:
        return (*(f"block{index}" for index in range(max(self.depth - 3, 1), self.depth)), "norm")

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        if x.shape[1:3] != (self.image_size,) * 2:
            raise InputError(
                f"This ViT cannot take images of {x.shape[1]}x{x.shape[2]} pixels: resize them to "
                f"{self.image_size}x{self.image_size}."
            )
        x = Patches(self.width, self.patch_size, name="patches")(x)
        token = self.param("cls_token", _small_normal, (1, 1, self.width))
        x = jnp.concatenate([token.repeat(len(x), 0), x], axis=1)
        x += self.param("pos_embed", _small_normal, (1, *x.shape[1:]))
        for index in range(self.depth):
            x = Block(self.heads, self.mlp_width, self.epsilon, name=f"block{index}")(x)
        return _Dense(self.num_classes, name="head")(_LayerNorm(self.epsilon, name="norm")(x[:, 0]))


_RENAMES: Renames = (
    (r"^patch_embed\.proj$|^vit\.embeddings\.patch_embeddings\.projection$", "patches"),
    (r"^vit\.embeddings$", ""),
    (r"^vit\.layernorm$", "norm"),
    (r"^classifier$", "head"),
    (r"^(blocks|vit\.encoder\.layer|vit\.layers)\.(\d+)", r"block\2"),
    (r"\.(attn|mlp|attention\.attention)\.", "."),
    (r"attention\.q_proj$", "query"),
    (r"attention\.k_proj$", "key"),
    (r"attention\.v_proj$", "value"),
    (r"attention\.(output\.dense|o_proj)$", "proj"),
    (r"intermediate\.dense$", "fc1"),
    (r"output\.dense$", "fc2"),
    (r"layernorm_before$", "norm1"),
    (r"layernorm_after$", "norm2"),
)
_HEAD_WIDTH = 64  # In every published size of ViT and DeiT up to large.
_HEAD_COUNTS = {"tiny": 3, "small": 6, "base": 12, "large": 16}
_TRANSFORMERS_EPSILON = 1e-12


def _read_timm_settings(arguments: ConfigSection, architecture: str) -> dict[str, Any]:
    # Overriding the width does not change the architecture's head count.
    has_custom_width = architecture and "embed_dim" in arguments
    head_count = _HEAD_COUNTS[architecture.split("_")[1]] if has_custom_width else None
    arguments.get_square_size("patch_size")
    return {
        "heads": arguments.get_integer("num_heads", 1024, head_count),
        "depth": arguments.get_integer("depth", 1000),
        "image_size": arguments.get_square_size("img_size"),
    }


def _read_transformers_settings(config: ConfigSection, architecture: str) -> dict[str, Any]:
    config.get_square_size("patch_size")
    head_count = _HEAD_COUNTS["base"] if "hidden_size" in config else None
    return {
        "heads": config.get_integer("num_attention_heads", 1024, head_count),
        "depth": config.get_integer("num_hidden_layers", 1000),
        "epsilon": config.get_number("layer_norm_eps", 0, 1),
        "image_size": config.get_square_size("image_size"),
    }


_TIMM_RULES = ConfigRules(
    supported_values={
        "act_layer": ["gelu"],
        "class_token": [True],
        "fc_norm": [False],
        "final_norm": [True],
        "global_pool": ["token"],
        "in_chans": [3],
        "no_embed_class": [False],
        "pos_embed": ["learn"],
        "pre_norm": [False],
        "proj_bias": [True],
        "qk_norm": [False],
        "qkv_bias": [True],
        "reg_tokens": [0],
    },
    ignored_keys="""
        attn_drop_rate drop_path_rate drop_rate dynamic_img_pad dynamic_img_size embed_dim fix_init
        mlp_ratio num_classes patch_drop_rate pos_drop_rate proj_drop_rate weight_init
    """,
    read_settings=_read_timm_settings,
)
_TRANSFORMERS_RULES = ConfigRules(
    supported_values={
        "architectures": [["ViTForImageClassification"], ["ViTModel"]],
        "hidden_act": ["gelu", "gelu_python"],
        "qkv_bias": [True],
    },
    ignored_keys="""
        attention_probs_dropout_prob encoder_stride hidden_dropout_prob hidden_size
        intermediate_size pooler_act pooler_output_size
    """,
    read_settings=_read_transformers_settings,
)
_TIMM_PATTERN = r"(vit|deit)_(tiny|small|base|large)_patch\d+_\d+"
_SCHEMA = ConfigSchema("vit", "ViT or DeiT", _TIMM_PATTERN, _TIMM_RULES, _TRANSFORMERS_RULES)


def _convert_weights(state_dict: StateDict) -> StateDict:
    """As `to_flax`, with transformers' query, key and value layers concatenated."""
    weights = state_dict.to_flax(_RENAMES)
    tensors = weights.tensors
    moves: dict[str, TensorSource] = {}
    for query in [name for name in tensors if "/query/" in name]:
        parts = [query.replace("/query/", f"/{part}/") for part in ("query", "key", "value")]
        if all(part in tensors and tensors[part].shape == tensors[query].shape for part in parts):
            qkv = query.replace("/query/", "/qkv/")
            tensors[qkv] = np.concatenate([tensors.pop(part) for part in parts], axis=-1)
            moves |= {part: TensorSource((qkv,), (index, 3)) for index, part in enumerate(parts)}
    if "params/position_embeddings" in tensors:
        tensors["params/pos_embed"] = tensors.pop("params/position_embeddings")
        moves["params/position_embeddings"] = TensorSource(("params/pos_embed",))
    sources = {key: moves.get(x.names[0], x) for key, x in (weights.sources or {}).items()}
    return weights._replace(sources=sources)


def _convert_state_dict(state_dict: StateDict) -> ConvertedNetwork:
    """Accepts the names of timm and transformers."""
    weights, is_transformers = _convert_weights(state_dict), state_dict.has_key(r"vit\.")
    class_count = weights.get_shape("head/kernel", 2)[1]
    config = state_dict.read_config(_SCHEMA, class_count, use_default_processor=is_transformers)
    patch_size, _, _, width = weights.get_shape("patches/kernel", 4)
    heads = config.get("heads", width // _HEAD_WIDTH)
    if not heads or width % heads:
        raise InputError(
            f"{weights.model_name} has width {width}, which is not divisible into {heads} heads: "
            "set num_attention_heads or model_args.num_heads in a config.json beside it."
        )
    image_size = patch_size * max(math.isqrt(weights.get_shape("pos_embed", 3)[1] - 1), 1)
    if config.get("image_size", image_size) != image_size:
        raise InputError(
            f"{weights.model_name} has position embeddings for {image_size} pixels, but its "
            f"config.json has an image_size or img_size of {config['image_size']}: correct it."
        )
    module = ViT(
        width=width,
        heads=heads,
        mlp_width=weights.get_shape("block0/fc1/kernel", 2)[1],
        depth=config.get("depth", weights.count_modules("block")),
        patch_size=patch_size,
        image_size=image_size,
        num_classes=class_count,
        epsilon=config.get("epsilon", _TRANSFORMERS_EPSILON if is_transformers else ViT.epsilon),
    )
    settings = IMAGENET_GEOMETRY | IMAGENET_NORMALIZATION | config | {"input_size": image_size}
    return ConvertedNetwork(module, weights.tensors, settings, sources=weights.sources)


def _describe_module(module: ViT) -> dict[str, Any]:
    # timm has no argument for epsilon. Loading refuses the key instead of assuming timm's value.
    epsilon = {} if module.epsilon == ViT.epsilon else {"layer_norm_eps": module.epsilon}
    return {"model_args": {"num_heads": module.heads}, **epsilon}


_TIMM_RENAMES: Renames = (
    (r"^block(\d+)\.", r"blocks.\1."),
    (r"\.(qkv|proj)\.", r".attn.\1."),
    (r"\.(fc\d)\.", r".mlp.\1."),
    (r"^patches", "patch_embed.proj"),
)
_SHORT_NAMES = {
    f"deit_{size}": f"timm/deit_{size}_patch16_224.fb_in1k" for size in ("tiny", "small", "base")
}
register_family(
    NetworkFamily(
        ViT,
        key_pattern=r"blocks\.\d+\.attn|vit\.",
        convert=_convert_state_dict,
        torch_naming=TorchNaming(_TIMM_RENAMES, _describe_module),
        short_names=_SHORT_NAMES,
    )
)
