"""A tiny vision projector with random weights, so that a real server can be started with `--mmproj`."""

import base64
from pathlib import Path

import gguf
import numpy as np

from proxy.commands.local.smol import write_model
from tests.rig.models import WIDTH

INNER, PATCH, PATCHES_PER_SIDE = 32, 14, 4


def write_projector(path: Path) -> Path:
    """Gemma 3's layout with one layer. It fits every random model of the rig."""
    out = gguf.GGUFWriter(None, "clip")
    out.add_clip_has_vision_encoder(True)
    out.add_clip_projector_type("gemma3")
    out.add_vision_use_gelu(True)
    out.add_vision_image_size(PATCH * PATCHES_PER_SIDE)
    out.add_vision_patch_size(PATCH)
    out.add_vision_embedding_length(INNER)
    out.add_vision_feed_forward_length(2 * INNER)
    out.add_vision_projection_dim(WIDTH)
    out.add_vision_block_count(1)
    out.add_vision_head_count(1)
    out.add_vision_attention_layernorm_eps(1e-6)
    out.add_vision_image_mean([0.5] * 3)
    out.add_vision_image_std([0.5] * 3)
    shapes = {
        "v.patch_embd.weight": (INNER, 3, PATCH, PATCH),
        "v.patch_embd.bias": (INNER,),
        "v.position_embd.weight": (PATCHES_PER_SIDE**2, INNER),
        "v.blk.0.ffn_up.weight": (2 * INNER, INNER),
        "v.blk.0.ffn_down.weight": (INNER, 2 * INNER),
        "mm.input_projection.weight": (INNER, WIDTH),
        "mm.soft_emb_norm.weight": (INNER,),
    }
    shapes |= {f"v.blk.0.attn_{part}.weight": (INNER, INNER) for part in ("q", "k", "v", "out")}
    shapes |= {
        f"v.{norm}.{kind}": (INNER,) for norm in ("blk.0.ln1", "blk.0.ln2", "post_ln") for kind in ("weight", "bias")
    }
    rng = np.random.default_rng(0)
    write_model(path, out, {name: rng.normal(0, 0.1, shape) for name, shape in shapes.items()}, f32="position_embd")
    return path


def picture(seed):
    """A part of a message."""
    pixels = np.random.default_rng(seed).integers(0, 256, 8 * 8 * 3, np.uint8).tobytes()
    data = base64.b64encode(b"P6 8 8 255\n" + pixels).decode()
    return {"type": "image_url", "image_url": {"url": f"data:image/x-portable-pixmap;base64,{data}"}}
