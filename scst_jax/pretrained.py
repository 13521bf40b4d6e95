"""Hugging Face's BERT and RoBERTa checkpoints, by name from the hub or from a folder."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Int

from scst_jax.agents.bert import PAD, Architecture
from scst_jax.agents.continual import BertEncoder
from scst_jax.envs.config import ConfigError, validate
from scst_jax.envs.extras import need
from scst_jax.runner.directory import PathLike, as_path

Tokens = Int[np.ndarray, "rows length"]

_WEIGHTS, _POOLING = "model.safetensors", "1_Pooling/config.json"
_FILES = ["config.json", _WEIGHTS, _POOLING, "tokenizer.json", "tokenizer_config.json", "vocab.txt"]
_SIZES = {
    "vocabulary": "vocab_size",
    "positions": "max_position_embeddings",
    "width": "hidden_size",
    "layers": "num_hidden_layers",
    "heads": "num_attention_heads",
    "inner_width": "intermediate_size",
    "norm_epsilon": "layer_norm_eps",
    "dropout": "hidden_dropout_prob",
    "attention_dropout": "attention_probs_dropout_prob",
}
_DENSE = {
    "query": "attention.self.query",
    "key": "attention.self.key",
    "value": "attention.self.value",
    "attended": "attention.output.dense",
    "inner": "intermediate.dense",
    "output": "output.dense",
}
_NORMS = {"attention_norm": "attention.output.LayerNorm", "output_norm": "output.LayerNorm"}
_SUPPORTED = {
    "model_type": ("bert", "roberta", "xlm-roberta"),
    "hidden_act": ("gelu",),
    "position_embedding_type": ("absolute", None),
    "is_decoder": (False, None),
}


class Pretrained(NamedTuple):
    """`Bert(architecture).apply({"params": params}, tokens)` runs it."""

    architecture: Architecture
    params: dict[str, Any]
    folder: Path

    def tokenize(self, texts: Sequence[str], length: int = 32) -> Tokens:
        """A row for each text, with the model's special tokens, cut or padded to `length`."""
        if not 3 <= length <= self.architecture.positions:
            raise ConfigError(
                f"length is {length}, but must be from 3 to {self.architecture.positions} tokens."
            )
        tokenizer = _tokenizer(self.folder)
        tokenizer.no_padding()
        tokenizer.enable_truncation(length)
        tokens = np.full((len(texts), length), PAD, np.int32)
        for row, encoding in zip(tokens, tokenizer.encode_batch(list(texts)), strict=True):
            row[: len(encoding)] = encoding.ids
        return tokens

    def encoder_for(self, tokens: Tokens) -> tuple[BertEncoder, Tokens]:
        """An encoder with the embeddings of these tokens alone, and the tokens renumbered for it.

        The other embeddings would get no gradient and reach no output, so fine-tuning is the same without
        them. The encoder cannot read other tokens.
        """
        used, length = np.unique(tokens[tokens != PAD]), tokens.shape[1]
        params = self.params | {
            "words": self.params["words"][used],
            "positions": self.params["positions"][:length],
        }
        architecture = self.architecture.replace(vocabulary=len(used), positions=length)
        room = 128 if jax.default_backend() == "cpu" else 1024
        renumbered = np.where(tokens == PAD, PAD, np.searchsorted(used, tokens)).astype(np.int32)
        return BertEncoder(architecture, params, room=room), renumbered


def load(model: PathLike) -> Pretrained:
    """A model in a folder, or one on the hub, such as "google-bert/bert-base-cased". Heads are left out."""
    folder = as_path(model) if as_path(model).is_dir() else _download(str(model))
    config = _read_json(folder / "config.json")
    for name, allowed in _SUPPORTED.items():
        if config.get(name, allowed[0]) not in allowed:
            raise ConfigError(
                f"{model} has the {name} {config[name]!r}; only BERT and RoBERTa encoders load."
            )
    sizes = {ours: config[theirs] for ours, theirs in _SIZES.items() if theirs in config}
    architecture = Architecture(**sizes, pooling=_pooling(folder))
    validate(architecture)
    # RoBERTa counts positions from after its padding token.
    skipped = config.get("pad_token_id", 1) + 1 if "roberta" in config.get("model_type", "") else 0
    params = _read_weights(folder / _WEIGHTS, architecture.layers, skipped)
    return Pretrained(architecture.replace(positions=architecture.positions - skipped), params, folder)


def _download(name: str) -> Path:
    hub = need("huggingface_hub", "text")
    try:
        return Path(hub.snapshot_download(name, allow_patterns=_FILES))
    except Exception as error:  # The hub's own errors and its HTTP client's share no base class.
        raise ConfigError(
            f"The model {name!r} is no folder, and could not be downloaded from the Hugging Face hub "
            f"({type(error).__name__}). Check the name and the network, or give a folder that holds its "
            f"config.json, {_WEIGHTS} and tokenizer."
        ) from error


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise ConfigError(f"{path} cannot be read as a model's settings: {error}") from None


def _pooling(folder: Path) -> Any:
    """Sentence-transformers models say how they were trained to be read."""
    settings = _read_json(folder / _POOLING) if (folder / _POOLING).exists() else {}
    return (
        "mean"
        if settings.get("pooling_mode_mean_tokens") or settings.get("pooling_mode") == "mean"
        else "first"
    )


def _read_weights(path: Path, layers: int, skipped_positions: int) -> dict[str, Any]:
    safetensors = need("safetensors", "text")
    try:
        stored = need("safetensors.numpy", "text").load_file(path)
    except (OSError, safetensors.SafetensorError) as error:
        raise ConfigError(
            f"{path} cannot be read ({error}). The weights must be one safetensors file."
        ) from None
    tensors = {
        re.sub(r"^(ro)?berta?\.", "", name).replace(".gamma", ".weight").replace(".beta", ".bias"): tensor
        for name, tensor in stored.items()
    }

    def read(name: str) -> np.ndarray:
        if name not in tensors:
            raise ConfigError(f"{path} lacks the tensor {name}.")
        return np.asarray(tensors[name], np.float32)

    def norm(name: str) -> dict[str, np.ndarray]:
        return {"scale": read(f"{name}.weight"), "bias": read(f"{name}.bias")}

    def dense(name: str) -> dict[str, np.ndarray]:
        return {"kernel": np.ascontiguousarray(read(f"{name}.weight").T), "bias": read(f"{name}.bias")}

    def layer(prefix: str) -> dict[str, Any]:
        norms = {ours: norm(prefix + theirs) for ours, theirs in _NORMS.items()}
        return norms | {ours: dense(prefix + theirs) for ours, theirs in _DENSE.items()}

    return {
        "words": read("embeddings.word_embeddings.weight"),
        "positions": read("embeddings.position_embeddings.weight")[skipped_positions:],
        "segment": read("embeddings.token_type_embeddings.weight")[0],
        "embedding_norm": norm("embeddings.LayerNorm"),
    } | {f"layer_{index}": layer(f"encoder.layer.{index}.") for index in range(layers)}


def _tokenizer(folder: Path) -> Any:
    tokenizers = need("tokenizers", "text")
    whole, words, settings = (
        folder / name for name in ("tokenizer.json", "vocab.txt", "tokenizer_config.json")
    )
    if not (whole.exists() or words.exists()):
        raise ConfigError(f"{folder} has no tokenizer: it needs tokenizer.json or vocab.txt.")
    lowercase = _read_json(settings).get("do_lower_case", True) if settings.exists() else True
    try:
        if whole.exists():
            return tokenizers.Tokenizer.from_file(str(whole))
        return tokenizers.BertWordPieceTokenizer(str(words), lowercase=lowercase)
    except Exception as error:  # The library raises nothing narrower.
        raise ConfigError(f"The tokenizer in {folder} cannot be read: {error}") from None
