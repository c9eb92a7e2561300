"""SmolLM2-135M-Instruct as a GGUF file, converted from its publisher's weights. Needs the `demo` extra."""

import json
from collections.abc import Sequence
from pathlib import Path

import gguf
import numpy as np
import safetensors
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray

from proxy.folders import cache_dir

REPO = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEMPLATE = Path(__file__).with_name("chat.jinja")
HEAD, CONTEXT = 64, 8192
SHAPE = 576, 1536, 9, 3, 30  # as `start_model` takes it


def smol_model() -> Path:
    """Returns the path of SmolLM2-135M as a GGUF file, which is downloaded and converted on first use."""
    path = cache_dir() / "smol.gguf"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        write_model(path, start_model("smol", "llama", SHAPE, CONTEXT), weights())
    return path


def tokenizer_file() -> Path:
    return Path(hf_hub_download(REPO, "tokenizer.json"))


def vocabulary() -> tuple[list[str], list[str], set[int]]:
    """Returns SmolLM2's tokens in the order of their ids, its BPE merges, and the ids of its control tokens."""
    spec = json.loads(tokenizer_file().read_bytes())
    tokens = sorted(spec["model"]["vocab"], key=spec["model"]["vocab"].get)
    merges = [m if isinstance(m, str) else " ".join(m) for m in spec["model"]["merges"]]
    return tokens, merges, {token["id"] for token in spec["added_tokens"]}


def start_model(
    name: str, arch: str, shape: tuple[int, ...], context: int, tags: Sequence[str] = ()
) -> gguf.GGUFWriter:
    """Returns a GGUF writer whose header has this shape, SmolLM2's vocabulary and the tool-calling template."""
    width, ffn, heads, kv_heads, layers = shape
    tokens, merges, control = vocabulary()
    out = gguf.GGUFWriter(None, arch)
    out.add_name(name)
    out.add_context_length(context)
    out.add_embedding_length(width)
    out.add_feed_forward_length(ffn)
    out.add_head_count(heads)
    out.add_head_count_kv(kv_heads)
    out.add_key_length(HEAD)
    out.add_value_length(HEAD)
    out.add_block_count(layers)
    out.add_rope_dimension_count(HEAD)
    out.add_rope_freq_base(100_000.0)
    out.add_layer_norm_rms_eps(1e-5)
    out.add_tokenizer_model("gpt2")
    out.add_tokenizer_pre("smollm")
    out.add_token_list([*tokens, *tags])
    out.add_token_merges(merges)
    kinds = gguf.TokenType
    own = [kinds.CONTROL if i in control else kinds.NORMAL for i in range(len(tokens))]
    out.add_token_types(own + [kinds.USER_DEFINED] * len(tags))
    out.add_bos_token_id(1)
    out.add_eos_token_id(2)
    out.add_add_bos_token(False)
    out.add_chat_template(TEMPLATE.read_text())
    return out


def write_model(
    path: Path, out: gguf.GGUFWriter, tensors: dict[str, NDArray[np.floating]], *, f32: str | None = None
) -> None:
    """Adds the tensors to the GGUF writer `out`, and writes the model file to `path`.

    Matrices are stored in 16 bits. Vectors keep 32 bits, as do matrices whose name contains the argument `f32`.
    """
    for name, values in tensors.items():
        keep_f32 = values.ndim == 1 or (f32 is not None and f32 in name)
        out.add_tensor(name, values.astype(np.float32 if keep_f32 else np.float16))
    partial = path.with_suffix(".partial")
    out.write_header_to_file(partial)
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()
    partial.replace(path)


def weights() -> dict[str, NDArray[np.floating]]:
    """Downloads SmolLM2's published weights, and returns the tensors under the names that they have in a GGUF file."""
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, SHAPE[-1])
    tensors: dict[str, NDArray[np.floating]] = {}
    for name, raw in safetensors.deserialize(Path(hf_hub_download(REPO, "model.safetensors")).read_bytes()):  # type: ignore[no-untyped-call]
        bfloat16 = np.frombuffer(raw["data"], np.uint16).reshape(raw["shape"])
        values = (bfloat16.astype(np.uint32) << 16).view(np.float32)
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # GGUF interleaves the rotary halves
            values = values.reshape(-1, 2, HEAD // 2, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
        tensors[str(names.get_name(name, try_suffixes=(".weight",)))] = values
    return tensors
