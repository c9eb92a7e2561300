"""Small models with seeded random weights that a real llama-server loads.

dense   Llama architecture: its KV cache can be cut anywhere.
hybrid  Qwen3.5 architecture (Gated DeltaNet and attention): rolls back only to a checkpoint.
swa     Gemma 3 architecture (sliding window): likewise.
nan     `dense`, but the token POISON has a NaN embedding, so a prompt with it gives non-finite logits.
caller  `dense`, but it opens a tool call at once, and stops after it.
X-tags  Model X, with the tags of llama.cpp's templates as tokens.
X-lora  A LoRA adapter for model X.
smol    SmolLM2 with its real weights.

smol-q8      The same in 8 bits, as people run models.
smol-window  `smol-q8` with a sliding window in its first three layers.

The tiny models cost a thirtieth as much, so a day's conversation takes seconds on them. They know only 3,000 tokens,
so take their text from `tests.rig.front.text`.

tiny-dense    Like `dense`.
tiny-hybrid   Like `hybrid`.
tiny-qwen     Like `hybrid`, with Qwen3.5's template and tags, under which it can say a scripted reply.
tiny-mtp      `tiny-qwen` with a next-token head, so that `--spec-type draft-mtp` really runs.
tiny-gemma    Like `swa`, with Gemma 4's template and tags.
tiny-glm      Like `dense`, with GLM-4.7's template and tags. It can say a scripted reply under Qwen3.5's template.
tiny-indexer  MiniMax M3 architecture: full attention and a second cache for its indexer. It has Qwen3.5's template.
tiny-gpt-oss  The gpt-oss architecture: a window in every other layer, attention sinks and experts.
tiny-gemma4   Gemma 4 architecture: a window, and last layers that share the cache of earlier ones.
tiny-assistant  Its draft model, which reads its cache.

`tiny-wide` is like `swa`, with 128 layers of 64 heads. Its state takes 2 MiB a token, or 4 MiB in 32 bits.
`tiny-qwen-slow` and three others like it have the tiny model's state, and compute for long enough to be timed.
"""

from collections.abc import Callable
from dataclasses import astuple, dataclass, replace
from itertools import pairwise
from pathlib import Path

import gguf
import numpy as np
from filelock import FileLock

from proxy.commands.local import smol
from proxy.commands.local.smol import HEAD, smol_model, start_model, vocabulary, write_model
from proxy.folders import cache_dir
from tests.rig.templates import tags, template_folder

ARCHITECTURES = {"dense": "llama", "nan": "llama", "caller": "llama", "hybrid": "qwen35", "swa": "gemma3"}
POISON = "<empty_output>"
WIDTH, FFN, HEADS, KV_HEADS, LAYERS = 256, 768, 4, 2, 6
CONTEXT, WINDOW, TINY_VOCABULARY = 131_072, 256, 3000

Shapes = dict[str, tuple[int, ...]]
QK_NORM: Shapes = {"attn_q_norm.weight": (HEAD,), "attn_k_norm.weight": (HEAD,)}


@dataclass(frozen=True)
class Size:
    width: int
    ffn: int
    heads: int
    kv_heads: int
    layers: int

    def norms(self, *names) -> Shapes:
        return {f"{name}.weight": (self.width,) for name in names}

    @property
    def attention(self) -> Shapes:
        return {
            "attn_q.weight": (self.heads * HEAD, self.width),
            "attn_k.weight": (self.kv_heads * HEAD, self.width),
            "attn_v.weight": (self.kv_heads * HEAD, self.width),
            "attn_output.weight": (self.width, self.heads * HEAD),
        }

    @property
    def gated_attention(self) -> Shapes:
        return self.attention | QK_NORM | {"attn_q.weight": (2 * self.heads * HEAD, self.width)}

    @property
    def feed_forward(self) -> Shapes:
        return self.norms("attn_norm") | {
            "ffn_gate.weight": (self.ffn, self.width),
            "ffn_up.weight": (self.ffn, self.width),
            "ffn_down.weight": (self.width, self.ffn),
        }


SMALL_SIZE, TINY_SIZE = Size(WIDTH, FFN, HEADS, KV_HEADS, LAYERS), Size(64, 128, 2, 1, 4)


@dataclass(frozen=True)
class Tiny:
    """The recipe for a tiny model. `roles` become control tokens, and `tags` become tokens that it may say."""

    arch: str
    template: str | None = None
    roles: str = ""
    tags: str = ""
    has_mtp: bool = False
    size: Size = TINY_SIZE


_THINK = "<think> </think> <tool_call> </tool_call> <tool_response> </tool_response>"
_QWEN = Tiny("qwen35", "Qwen3.5-4B", tags=_THINK)
TINY = {
    "tiny-dense": Tiny("llama"),
    "tiny-hybrid": Tiny("qwen35"),
    "tiny-qwen": _QWEN,
    "tiny-mtp": replace(_QWEN, has_mtp=True),
    "tiny-indexer": replace(_QWEN, arch="minimax-m3"),
    "tiny-wide": Tiny("gemma3", size=replace(TINY_SIZE, heads=64, kv_heads=64, layers=128)),
    "tiny-gpt-oss": Tiny("gpt-oss"),
    "tiny-gemma4": Tiny("gemma4"),
    "tiny-assistant": Tiny("gemma4-assistant", size=replace(TINY_SIZE, width=32)),
    "tiny-gemma": Tiny(
        "gemma3",
        "google-gemma-4-31B-it",
        "<|turn> <turn|> <|think|>",
        '<|channel> <channel|> <|tool> <tool|> <|tool_call> <tool_call|> <|tool_response> <tool_response|> <|"|>',
    ),
    "tiny-glm": Tiny(
        "llama",
        "GLM-4.7-Flash",
        "[gMASK] <sop> <|system|> <|user|> <|assistant|> <|observation|>",
        f"{_THINK} <arg_key> </arg_key> <arg_value> </arg_value>",
    ),
}
TINY |= {
    f"{name}-slow": replace(TINY[name], size=replace(TINY_SIZE, ffn=16384))
    for name in ("tiny-qwen", "tiny-mtp", "tiny-gemma", "tiny-glm")
}


def model_path(name: str) -> Path:
    """The path of a model, made on first use."""
    path = cache_dir() / "rig" / f"{name}.gguf"
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        if name == "smol":
            return smol_model()
        if not path.exists():
            make = tiny_model if name in TINY else lora_adapter if name.endswith("-lora") else random_model
            (quantised_smol if name.startswith("smol-") else make)(path)
    return path


def quantised_smol(path: Path) -> None:
    has_window, tensors, kind = path.stem == "smol-window", smol.weights(), gguf.GGMLQuantizationType.Q8_0
    out, (*_, heads, _, layers) = (
        start_model(path.stem, "granite_swa" if has_window else "llama", smol.SHAPE, smol.CONTEXT),
        smol.SHAPE,
    )
    if has_window:
        out.add_logit_scale(1.0)
        out.add_sliding_window(WINDOW)
        out.add_sliding_window_pattern([i < 3 for i in range(layers)])
        tensors |= {f"blk.{i}.attn_sinks.weight": np.full(heads, -100.0) for i in range(layers)}  # of no effect
    for name in [name for name, values in tensors.items() if values.ndim > 1]:
        out.add_tensor(name, gguf.quants.quantize(tensors.pop(name), kind), raw_dtype=kind)
    write_model(path, out, tensors)


def random_model(path: Path) -> None:
    arch, tokens = ARCHITECTURES[path.stem.removesuffix("-tags")], vocabulary()[0]
    added = [tag for tag in tags() if tag not in tokens] if path.stem.endswith("-tags") else []
    out = start_model(path.stem, arch, astuple(SMALL_SIZE), CONTEXT, added)
    tokens += added
    tensors = random_tensors(tokens, SMALL_SIZE, LAYOUTS[arch](out, SMALL_SIZE))
    if path.stem == "nan":
        tensors["token_embd.weight"][tokens.index(POISON)] = np.nan
    if path.stem == "caller":
        chain = ["Ċ", "<", "tool", "_", "call", ">", "Ċ"]
        for before, after in pairwise(map(tokens.index, chain)):
            tensors["output.weight"][after] = 10 * tensors["token_embd.weight"][before]
        tensors["output.weight"][tokens.index("<|im_end|>")] = 1.2 * tensors["output.weight"][after]
    write_model(path, out, tensors, f32="conv1d")


def tiny_model(path: Path) -> None:
    recipe = TINY[path.stem]
    size = replace(recipe.size, layers=recipe.size.layers + recipe.has_mtp)
    out = start_model(path.stem, recipe.arch, astuple(size), CONTEXT)
    tokens = shrink_vocabulary(out, recipe)
    if recipe.template:
        del out.kv_data[0][gguf.Keys.Tokenizer.CHAT_TEMPLATE]
        out.add_chat_template((template_folder() / f"{recipe.template}.jinja").read_text())
    tensors = random_tensors(tokens, recipe.size, LAYOUTS[recipe.arch](out, recipe.size))
    if recipe.has_mtp:
        out.add_nextn_predict_layers(1)
        tensors |= next_token_head(recipe.size)
    if recipe.arch.startswith("gemma4"):
        tensors["rope_freqs.weight"] = np.ones(HEAD // 2)
    if recipe.arch == "gemma4-assistant":
        del tensors["output.weight"]
        own, target = size.width, TINY_SIZE.width
        tensors |= noise(
            {"nextn.pre_projection.weight": (own, 2 * target), "nextn.post_projection.weight": (target, own)}
        )
    write_model(path, out, tensors, f32="bias" if recipe.arch == "gpt-oss" else "conv1d")


def shrink_vocabulary(out: gguf.GGUFWriter, recipe: Tiny) -> list[str]:
    """Replaces the header's vocabulary with its first tokens and the recipe's own, and returns the new one."""
    tokens, merges, control = vocabulary()
    kept = set(tokens := tokens[:TINY_VOCABULARY])
    roles, own_tags, kinds = recipe.roles.split(), recipe.tags.split(), gguf.TokenType
    for key in (gguf.Keys.Tokenizer.LIST, gguf.Keys.Tokenizer.MERGES, gguf.Keys.Tokenizer.TOKEN_TYPE):
        del out.kv_data[0][key]
    out.add_token_list(tokens + roles + own_tags)
    out.add_token_merges([merge for merge in merges if {*merge.split(" "), merge.replace(" ", "")} <= kept])
    usual = [kinds.CONTROL if i in control else kinds.NORMAL for i in range(len(tokens))]
    out.add_token_types(usual + [kinds.CONTROL] * len(roles) + [kinds.USER_DEFINED] * len(own_tags))
    return tokens + roles + own_tags


def noise(shapes: Shapes) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(0)
    return {
        name: np.ones(shape) if len(shape) == 1 else rng.normal(0, shape[-1] ** -0.5, shape)
        for name, shape in shapes.items()
    }


def random_tensors(tokens: list[str], size: Size, layer: Callable[[int], Shapes]) -> dict[str, np.ndarray]:
    shapes: Shapes = {
        "token_embd.weight": (len(tokens), size.width),
        "output_norm.weight": (size.width,),
        "output.weight": (len(tokens), size.width),
    }
    for i in range(size.layers):
        shapes |= {f"blk.{i}.{name}": shape for name, shape in layer(i).items()}
    tensors = noise(shapes)
    # Strong embeddings keep greedy answers from looping; sharp attention makes them depend on the whole prompt.
    tensors["token_embd.weight"] *= 8
    for name in tensors:
        if name.endswith("attn_q.weight"):
            tensors[name] *= 3
        if name.endswith("ssm_a"):
            tensors[name] *= -0.05  # a slow decay, so that old tokens still shape the state
    # Only whole words can win a greedy pick, so answers are valid text that tokenizes back to itself.
    is_word = np.array([t.startswith("Ġ") and t[1:].isascii() and t[1:].isalpha() for t in tokens])
    tensors["output.weight"] *= 4 * is_word[:, None]
    return tensors


def next_token_head(size: Size) -> dict[str, np.ndarray]:
    shapes = size.gated_attention | size.feed_forward | {"nextn.eh_proj.weight": (size.width, 2 * size.width)}
    shapes |= size.norms("post_attention_norm", "nextn.enorm", "nextn.hnorm", "nextn.shared_head_norm")
    return noise({f"blk.{size.layers}.{name}": shape for name, shape in shapes.items()})


def dense_layout(_: gguf.GGUFWriter, size: Size) -> Callable[[int], Shapes]:
    return lambda _: size.attention | size.feed_forward | size.norms("ffn_norm")


def window_layout(out: gguf.GGUFWriter, size: Size) -> Callable[[int], Shapes]:
    out.add_sliding_window(WINDOW)
    norms = size.norms("ffn_norm", "post_attention_norm", "post_ffw_norm")
    return lambda _: size.attention | QK_NORM | size.feed_forward | norms


def hybrid_layout(out: gguf.GGUFWriter, size: Size) -> Callable[[int], Shapes]:
    width, heads, inner = size.width, size.heads, size.heads * HEAD
    out.add_rope_dimension_sections([11, 11, 10, 0])
    out.add_ssm_conv_kernel(4)
    out.add_ssm_inner_size(inner)
    out.add_ssm_state_size(HEAD)
    out.add_ssm_time_step_rank(heads)
    out.add_ssm_group_count(heads)
    common = size.feed_forward | size.norms("post_attention_norm")
    delta_net: Shapes = {
        "attn_qkv.weight": (3 * inner, width),
        "attn_gate.weight": (inner, width),
        "ssm_conv1d.weight": (3 * inner, 4),
        "ssm_dt.bias": (heads,),
        "ssm_a": (heads,),
        "ssm_beta.weight": (heads, width),
        "ssm_alpha.weight": (heads, width),
        "ssm_norm.weight": (HEAD,),
        "ssm_out.weight": (width, inner),
    }
    return lambda i: common | (size.gated_attention if i % 4 == 3 else delta_net)


def indexer_layout(out: gguf.GGUFWriter, size: Size) -> Callable[[int], Shapes]:
    """The first layer is dense. The others have experts and an indexer, which this architecture ties together."""
    width, ffn, experts = size.width, size.ffn // 2, 4
    out.add_expert_count(experts)
    out.add_expert_used_count(2)
    out.add_expert_feed_forward_length(ffn)
    out.add_expert_shared_count(1)
    out.add_expert_gating_func(gguf.ExpertGatingFuncType.SIGMOID)
    out.add_leading_dense_block_count(1)
    indexer = {"head_count": size.kv_heads, "key_length": HEAD, "top_k": 64, "block_size": 64, "local_blocks": 1}
    for key, value in indexer.items():
        out.add_uint32(f"{out.arch}.attention.indexer.{key}", value)
    common = size.attention | QK_NORM | size.norms("attn_norm", "ffn_norm")
    sparse: Shapes = {
        "ffn_gate_inp.weight": (experts, width),
        "exp_probs_b.bias": (experts,),
        "ffn_gate_exps.weight": (experts, ffn, width),
        "ffn_up_exps.weight": (experts, ffn, width),
        "ffn_down_exps.weight": (experts, width, ffn),
        "ffn_gate_shexp.weight": (ffn, width),
        "ffn_up_shexp.weight": (ffn, width),
        "ffn_down_shexp.weight": (width, ffn),
        "indexer.q_proj.weight": (size.kv_heads * HEAD, width),
        "indexer.k_proj.weight": (HEAD, width),
        "indexer.q_norm.weight": (HEAD,),
        "indexer.k_norm.weight": (HEAD,),
    }
    return lambda i: common | (sparse if i else size.feed_forward)


def gpt_oss_layout(out: gguf.GGUFWriter, size: Size) -> Callable[[int], Shapes]:
    width, ffn, experts = size.width, size.ffn // 2, 4
    out.add_sliding_window(WINDOW // 2)
    out.add_expert_count(experts)
    out.add_expert_used_count(2)
    out.add_expert_feed_forward_length(ffn)
    shapes = size.attention | size.norms("attn_norm", "post_attention_norm")
    shapes |= {"attn_sinks.weight": (size.heads,), "attn_output.bias": (width,)}
    shapes |= {"ffn_gate_inp.weight": (experts, width), "ffn_gate_inp.bias": (experts,)}
    for name, (rows, columns) in {"gate": (ffn, width), "up": (ffn, width), "down": (width, ffn)}.items():
        shapes |= {f"ffn_{name}_exps.weight": (experts, rows, columns), f"ffn_{name}_exps.bias": (experts, rows)}
    return lambda _: shapes


def gemma4_layout(out: gguf.GGUFWriter, size: Size) -> Callable[[int], Shapes]:
    """Every other layer has a window. The last two have no keys and values, nor has any layer of the assistant."""
    is_assistant = out.arch != "gemma4"
    out.add_sliding_window(WINDOW)
    out.add_sliding_window_pattern([i % 2 == 0 for i in range(size.layers)])
    for key in ("attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa"):
        out.add_uint32(f"{out.arch}.{key}", HEAD)
    if is_assistant:
        out.add_nextn_predict_layers(size.layers)
        out.add_embedding_length_out(TINY_SIZE.width)
    else:
        out.add_shared_kv_layers(2)
        out.add_embedding_length_per_layer_input(0)
    whole = size.attention | QK_NORM | size.feed_forward | {"layer_output_scale.weight": (1,)}
    whole |= size.norms("ffn_norm", "post_attention_norm", "post_ffw_norm")
    sharing = {name: shape for name, shape in whole.items() if not name.startswith(("attn_k", "attn_v"))}
    return lambda i: sharing if is_assistant or i >= size.layers - 2 else whole


# Each writes its architecture's own settings into the header, and returns the shapes of a layer by its number.
LAYOUTS = {
    "llama": dense_layout,
    "gemma3": window_layout,
    "qwen35": hybrid_layout,
    "minimax-m3": indexer_layout,
    "gpt-oss": gpt_oss_layout,
    "gemma4": gemma4_layout,
    "gemma4-assistant": gemma4_layout,
}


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
