"""An open model's weights, under transformers' names, in one safetensors file or in shards.

They are read one tensor at a time, straight into the model, so memory never holds them twice.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from ...models import ModelConfig
from ..base import atomic
from ..base.errors import UserError, reason
from ..base.formats import Record, digest, sha256_of
from . import open_config

INDEX = "model.safetensors.index.json"
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
DTYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}  # by safetensors' names
SHARD_BYTES = 4 * 10**9


class Part(NamedTuple):
    """A tensor of theirs, as rows of one of ours."""

    theirs: str
    ours: str
    shape: tuple[int, ...]
    first_row: int

    def of(self, weights: Record) -> Tensor:
        return weights[self.ours][self.first_row : self.first_row + self.shape[0]]


def parts_of(sizes: ModelConfig, vocab_size: int) -> Iterator[Part]:
    yield Part(EMBEDDING, "embedding.weight", (vocab_size, sizes.width), 0)
    for index in range(sizes.layers):
        for ours, packed in _block_layout(sizes).items():
            row = 0
            for theirs, shape in packed.items():
                yield Part(f"model.layers.{index}.{theirs}", f"blocks.{index}.{ours}", shape, row)
                row += shape[0]
    yield Part("model.norm.weight", "norm.weight", (sizes.width,), 0)
    if not sizes.tied_head:
        yield Part(HEAD, "lm_head.weight", (vocab_size, sizes.width), 0)


def _block_layout(sizes: ModelConfig) -> dict[str, dict[str, tuple[int, ...]]]:
    """For each of our weights, the shapes of theirs that it packs, in their order."""
    width, hidden, head_dim = sizes.width, sizes.mlp_width, sizes.pooled_head_dim
    queries, keys = (heads * head_dim for heads in sizes.head_counts())
    rows = {"self_attn.q_proj": queries, "self_attn.k_proj": keys, "self_attn.v_proj": keys}
    layout: dict[str, dict[str, tuple[int, ...]]] = {
        "mixer_norm.weight": {"input_layernorm.weight": (width,)},
        "mixer.project.weight": {f"{name}.weight": (rows[name], width) for name in rows},
        "mixer.out.weight": {"self_attn.o_proj.weight": (width, queries)},
        "mlp_norm.weight": {"post_attention_layernorm.weight": (width,)},
        "mlp.up.weight": {f"mlp.{name}_proj.weight": (hidden, width) for name in ("gate", "up")},
        "mlp.down.weight": {"mlp.down_proj.weight": (width, hidden)},
    }
    if sizes.qkv_bias:
        layout["mixer.project.bias"] = {f"{name}.bias": (rows[name],) for name in rows}
    if sizes.out_bias:
        layout["mixer.out.bias"] = {"self_attn.o_proj.bias": (width,)}
    if sizes.qk_norm:
        layout["mixer.q_gain"] = {"self_attn.q_norm.weight": (head_dim,)}
        layout["mixer.k_gain"] = {"self_attn.k_norm.weight": (head_dim,)}
    return layout


class Entry(NamedTuple):
    file: Path
    dtype: str
    shape: tuple[int, ...]


@dataclass(frozen=True)
class OpenWeights:
    name: str  # of the model, for messages
    entries: dict[str, Entry]

    @classmethod
    def in_folder(cls, folder: Path, name: str) -> "OpenWeights":
        """Reads only the files' headers."""
        entries = {}
        for file in files_in(folder, name):
            try:
                with safe_open(file, "pt") as shard:
                    views = {key: shard.get_slice(key) for key in shard.keys()}  # noqa: SIM118
                    found = {key: (v.get_dtype(), tuple(v.get_shape())) for key, v in views.items()}
            except (OSError, SafetensorError) as error:
                raise UserError(f"cannot read {file}: {reason(error)}") from None
            for key, (dtype, shape) in found.items():
                if key in entries:
                    raise UserError(f"{name} has {key} in two of its shards")
                if not key.endswith(".rotary_emb.inv_freq"):  # which follows from the config
                    entries[key] = Entry(file, dtype, shape)
        return cls(name, entries)

    @property
    def dtype(self) -> str:
        return DTYPES[self.entries[EMBEDDING].dtype]

    def has_own_head(self) -> bool:
        """If so, transformers does not tie it, whatever the config says."""
        if not {EMBEDDING, HEAD} <= self.entries.keys():
            return False
        return not torch.equal(self._tensor(HEAD), self._tensor(EMBEDDING))

    def check(self, sizes: ModelConfig, vocab_size: int) -> None:
        """Raises unless these are all the weights of such a model, and no others."""
        shapes = {part.theirs: part.shape for part in parts_of(sizes, vocab_size)}
        for key, entry in self.entries.items():
            if entry.dtype not in DTYPES:
                raise UserError(
                    f"{self.name} has {key} in {entry.dtype}, and gatefuse reads only "
                    f"{', '.join(DTYPES.values())}: if it is quantised, give the original model"
                )
        if lacking := [key for key in shapes if key not in self.entries]:
            raise UserError(f"{self.name} lacks {lacking[0]}, which its config.json calls for")
        if unknown := self.entries.keys() - shapes.keys() - {HEAD}:
            raise UserError(f"{self.name} has {min(unknown)}, which gatefuse does not implement")
        for key, shape in shapes.items():
            if self.entries[key].shape != shape:
                raise UserError(
                    f"{self.name} has {key} of shape {list(self.entries[key].shape)}, where its "
                    f"config.json calls for {list(shape)}"
                )

    @torch.no_grad()
    def load_into(self, weights: Record, sizes: ModelConfig) -> None:
        """`weights` is a `state_dict`. A token that it adds starts near the mean of the others."""
        vocab_size = self.entries[EMBEDDING].shape[0]
        for part in parts_of(sizes, vocab_size):
            if part.theirs == HEAD and part.ours not in weights:  # a classifier's
                continue
            loaded = part.of(weights).copy_(self._tensor(part.theirs))
            if part.theirs in (EMBEDDING, HEAD):
                weights[part.ours][vocab_size:] += loaded.mean(0)

    def digest(self) -> str:
        files = sorted({entry.file for entry in self.entries.values()})
        return digest([sha256_of(file) for file in files])

    def _tensor(self, key: str) -> Tensor:
        file = self.entries[key].file
        try:
            with safe_open(file, "pt") as shard:
                return shard.get_tensor(key)
        except (OSError, SafetensorError) as error:
            raise UserError(f"cannot read {file}: {reason(error)}") from None


def files_in(folder: Path, name: str) -> list[Path]:
    if (folder / "model.safetensors").exists():
        return [folder / "model.safetensors"]
    if not (folder / INDEX).exists():
        raise UserError(
            f"{name} has no model.safetensors and no {INDEX}: gatefuse reads only safetensors, "
            "as transformers' save_pretrained writes them"
        )
    files = open_config.read(folder / INDEX).get("weight_map")
    if not isinstance(files, dict) or not all(map(_is_file_name, files.values())):
        raise UserError(f"{folder / INDEX} is damaged: weight_map must name files of its folder")
    return [folder / file for file in sorted(set(files.values()))]


def _is_file_name(name: object) -> bool:
    return isinstance(name, str) and Path(name).name == name


def write(folder: Path, weights: Record, sizes: ModelConfig, dtype_name: str) -> None:
    """Our `state_dict`, as transformers saves it. Memory holds one shard of it at a time."""
    dtype = getattr(torch, dtype_name)
    shards: list[list[Part]] = [[]]
    filled = total = 0
    for part in parts_of(sizes, len(weights["embedding.weight"])):
        size = part.of(weights).numel() * dtype.itemsize
        if filled and filled + size > SHARD_BYTES:
            shards.append([])
            filled = 0
        shards[-1].append(part)
        filled += size
        total += size

    files = {}
    for number, parts in enumerate(shards, start=1):
        stem = "model" if len(shards) == 1 else f"model-{number:05d}-of-{len(shards):05d}"
        tensors = {part.theirs: part.of(weights).to("cpu", dtype, copy=True) for part in parts}
        for key, tensor in tensors.items():
            if not tensor.isfinite().all():
                raise UserError(f"cannot export {key}: it is not finite in {dtype_name}")
            files[key] = f"{stem}.safetensors"
        try:
            save_file(tensors, folder / f"{stem}.safetensors", {"format": "pt"})
        except SafetensorError as error:
            raise UserError(f"cannot write the weights: {reason(error)}") from None
    if len(shards) > 1:
        atomic.write_json(folder / INDEX, {"metadata": {"total_size": total}, "weight_map": files})
