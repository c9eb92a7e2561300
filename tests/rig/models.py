"""Small models with seeded random weights that a real llama-server loads.

dense   Llama architecture: its KV cache can be cut anywhere.
hybrid  Qwen3.5 architecture (Gated DeltaNet and attention): rolls back only to a checkpoint.
swa     Gemma 3 architecture (sliding window): likewise.
nan     `dense`, but the token POISON has a NaN embedding, so a prompt with it gives non-finite logits.
caller  `dense`, but it opens a tool call at once, and stops after it.
X-tags  Model X, with the tags of llama.cpp's templates as tokens.
X-lora  A LoRA adapter for model X.
smol    SmolLM2 with its real weights.
"""

from collections.abc import Callable
from itertools import pairwise
from pathlib import Path

import gguf
import numpy as np
from filelock import FileLock

from proxy.commands.local.smol import HEAD, smol_model, start_model, vocabulary, write_model
from proxy.folders import cache_dir
from tests.rig.templates import tags

ARCHITECTURES = {"dense": "llama", "nan": "llama", "caller": "llama", "hybrid": "qwen35", "swa": "gemma3"}
POISON = "<empty_output>"
WIDTH, FFN, HEADS, KV_HEADS, LAYERS = 256, 768, 4, 2, 6

Shapes = dict[str, tuple[int, ...]]
ATTENTION: Shapes = {
    "attn_q.weight": (HEADS * HEAD, WIDTH),
    "attn_k.weight": (KV_HEADS * HEAD, WIDTH),
    "attn_v.weight": (KV_HEADS * HEAD, WIDTH),
    "attn_output.weight": (WIDTH, HEADS * HEAD),
}
QK_NORM: Shapes = {"attn_q_norm.weight": (HEAD,), "attn_k_norm.weight": (HEAD,)}
FEED_FORWARD: Shapes = {
    "attn_norm.weight": (WIDTH,),
    "ffn_gate.weight": (FFN, WIDTH),
    "ffn_up.weight": (FFN, WIDTH),
    "ffn_down.weight": (WIDTH, FFN),
}


def model_path(name: str) -> Path:
    """The path of a model, made on first use."""
    path = cache_dir() / "rig" / f"{name}.gguf"
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        if name == "smol":
            return smol_model()
        if not path.exists():
            (lora_adapter if name.endswith("-lora") else random_model)(path)
    return path


def random_tensors(tokens: list[str], layer: Callable[[int], Shapes]) -> dict[str, np.ndarray]:
    shapes: Shapes = {
        "token_embd.weight": (len(tokens), WIDTH),
        "output_norm.weight": (WIDTH,),
        "output.weight": (len(tokens), WIDTH),
    }
    for i in range(LAYERS):
        shapes |= {f"blk.{i}.{name}": shape for name, shape in layer(i).items()}
    rng = np.random.default_rng(0)
    tensors = {
        name: np.ones(shape) if len(shape) == 1 else rng.normal(0, shape[-1] ** -0.5, shape)
        for name, shape in shapes.items()
    }
    # Strong embeddings keep greedy answers from looping; sharp attention makes them depend on the whole prompt.
    tensors["token_embd.weight"] *= 8
    for name in tensors:
        if name.endswith("attn_q.weight"):
            tensors[name] *= 3
    # Only whole words can win a greedy pick, so answers are valid text that tokenizes back to itself.
    is_word = np.array([t.startswith("Ġ") and t[1:].isascii() and t[1:].isalpha() for t in tokens])
    tensors["output.weight"] *= 4 * is_word[:, None]
    return tensors


def random_model(path: Path) -> None:
    arch, tokens = ARCHITECTURES[path.stem.removesuffix("-tags")], vocabulary()[0]
    added = [tag for tag in tags() if tag not in tokens] if path.stem.endswith("-tags") else []
    out = start_model(path.stem, arch, (WIDTH, FFN, HEADS, KV_HEADS, LAYERS), 131_072, added)
    tokens += added
    if arch == "llama":
        tensors = random_tensors(tokens, lambda _: ATTENTION | FEED_FORWARD | {"ffn_norm.weight": (WIDTH,)})
    elif arch == "gemma3":
        out.add_sliding_window(256)
        norms = {f"{n}.weight": (WIDTH,) for n in ("ffn_norm", "post_attention_norm", "post_ffw_norm")}
        tensors = random_tensors(tokens, lambda _: ATTENTION | QK_NORM | FEED_FORWARD | norms)
    else:
        tensors = hybrid_tensors(out, tokens)
    if path.stem == "nan":
        tensors["token_embd.weight"][tokens.index(POISON)] = np.nan
    if path.stem == "caller":
        chain = ["Ċ", "<", "tool", "_", "call", ">", "Ċ"]
        for before, after in pairwise(map(tokens.index, chain)):
            tensors["output.weight"][after] = 10 * tensors["token_embd.weight"][before]
        tensors["output.weight"][tokens.index("<|im_end|>")] = 1.2 * tensors["output.weight"][after]
    write_model(path, out, tensors, f32="conv1d")


def hybrid_tensors(out: gguf.GGUFWriter, tokens: list[str]) -> dict[str, np.ndarray]:
    inner = HEADS * HEAD
    out.add_rope_dimension_sections([11, 11, 10, 0])
    out.add_ssm_conv_kernel(4)
    out.add_ssm_inner_size(inner)
    out.add_ssm_state_size(HEAD)
    out.add_ssm_time_step_rank(HEADS)
    out.add_ssm_group_count(HEADS)
    common = FEED_FORWARD | {"post_attention_norm.weight": (WIDTH,)}
    gated_attention = ATTENTION | QK_NORM | {"attn_q.weight": (2 * inner, WIDTH)}
    delta_net: Shapes = {
        "attn_qkv.weight": (3 * inner, WIDTH),
        "attn_gate.weight": (inner, WIDTH),
        "ssm_conv1d.weight": (3 * inner, 4),
        "ssm_dt.bias": (HEADS,),
        "ssm_a": (HEADS,),
        "ssm_beta.weight": (HEADS, WIDTH),
        "ssm_alpha.weight": (HEADS, WIDTH),
        "ssm_norm.weight": (HEAD,),
        "ssm_out.weight": (WIDTH, inner),
    }
    tensors = random_tensors(tokens, lambda i: common | (gated_attention if i % 4 == 3 else delta_net))
    for name in tensors:
        if name.endswith("ssm_a"):
            tensors[name] *= -0.05  # a slow decay, so that old tokens still shape the state
    return tensors


def lora_adapter(path: Path) -> None:
    out = gguf.GGUFWriter(None, ARCHITECTURES[path.stem.removesuffix("-lora")])
    out.add_type(gguf.GGUFType.ADAPTER)
    out.add_string(gguf.Keys.Adapter.TYPE, "lora")
    out.add_float32(gguf.Keys.Adapter.LORA_ALPHA, 8.0)
    rng = np.random.default_rng(1)
    tensors = {}
    for i in range(LAYERS):
        tensors[f"blk.{i}.ffn_up.weight.lora_a"] = rng.normal(0, WIDTH**-0.5, (8, WIDTH))
        tensors[f"blk.{i}.ffn_up.weight.lora_b"] = rng.normal(0, 0.3, (FFN, 8))
    write_model(path, out, tensors)
