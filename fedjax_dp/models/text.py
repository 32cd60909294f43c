"""A head from the class names alone, by the text tower of SigLIP or CLIP."""

import re
import string
from collections.abc import Callable, Sequence
from pathlib import Path

import jax
import numpy as np

from fedjax_dp.errors import InputError, explained, log, some
from fedjax_dp.models import checkpoints, families, registry, transformer, vit
from fedjax_dp.models.backbone import flatten, weights_digest
from fedjax_dp.models.hub import Checkpoint, Entries
from fedjax_dp.progress import progress_bar

_BATCH = 8
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_KEYS = {
    r"^tokens": "embeddings.token_embedding.weight",
    r"^positions": "embeddings.position_embedding.weight",
    r"^norm\.": "final_layer_norm.",
    **vit.TOWER_BLOCKS,
}
_CLIP_KEYS = _KEYS | {r"^head": "text_projection"}
_CLIP_END = "<|endoftext|>"


def class_head(
    source: str, prompt: str, class_names: Sequence[str], weights: str = ""
) -> tuple[np.ndarray, np.ndarray]:
    """A kernel [D, K] and a bias [K] that take image features of unit length to the towers' logits.

    Args:
        source, weights: `model.backbone` and `model.weights`.
        prompt: text with one `{}`, which each name replaces. Underscores in names become spaces.
    """
    text, checkpoint = check(source, prompt, weights), Checkpoint(source, weights)
    ids = token_ids(checkpoint, text, prompt, class_names)
    tensors = checkpoints.read_tensors(file := checkpoint.tensor_file(), text_tower=True)
    scale = _scalar(file, tensors, "logit_scale")
    bias = 0.0 if text.is_clip else _scalar(file, tensors, "logit_bias")
    features = _features(file, tensors, text, ids)
    kernel = np.exp(scale) * features.T / np.linalg.norm(features, axis=1)
    return kernel.astype(np.float32), np.full(len(ids), bias, np.float32)


def digest(source: str, weights: str = "") -> str:
    """Names the text tower's weights."""
    tensors = checkpoints.read_tensors(Checkpoint(source, weights).tensor_file(), text_tower=True)
    return weights_digest({key: np.atleast_1d(value) for key, value in tensors.items()})


def check(
    source: str, prompt: str, weights: str = "", multi_label: bool = False
) -> transformer.Text:
    """The design of the text tower, if there is one and the prompt and the labels suit it."""
    if prompt.count("{}") != 1:
        raise InputError(
            f"head.prompt needs exactly one {{}} for the class name, as in 'a photo of a {{}}.'. "
            f"It is {prompt!r}."
        )
    checkpoint = Checkpoint(source, weights)
    config = registry.read_config(checkpoint) if registry.is_checkpoint(source) else None
    if config is None or config.get("model_type") not in ("siglip", "clip"):
        raise InputError(
            f"head.prompt needs a backbone with a text tower, and {source} has none. Set "
            "model.backbone=google/siglip-base-patch16-224, or leave head.prompt empty."
        )
    text = families.text_tower(config)
    if multi_label and text.is_clip:
        raise InputError(
            "head.prompt needs a SigLIP for multi-label data. CLIP only ranks classes against each "
            "other, so it would give every image every label."
        )
    return text


def token_ids(
    checkpoint: Checkpoint, text: transformer.Text, prompt: str, class_names: Sequence[str]
) -> np.ndarray:
    """[K, length]. SigLIP was trained on padded rows with no mask, so the padding counts."""
    encode, padding = _tokeniser(checkpoint, text.is_clip)
    ids = np.full((len(class_names), text.length), padding, np.int32)
    for row, name in zip(ids, class_names, strict=True):
        # A file name that is not UTF-8 gives a class name with lone surrogates.
        words = prompt.replace("{}", name.replace("_", " ")).encode(errors="replace").decode()
        if len(tokens := encode(words)) > text.length:
            raise InputError(
                f"head.prompt with the class {name[:80]!r} has {len(tokens)} tokens, and the text "
                f"tower reads {text.length}. Shorten one of them."
            )
        row[: len(tokens)] = tokens
    if ids.max() >= text.vocabulary:
        raise InputError(f"The tokeniser of {checkpoint.backbone} has more words than vocab_size.")
    _, group, counts = np.unique(ids, axis=0, return_inverse=True, return_counts=True)
    if alike := [name for name, i in zip(class_names, group, strict=True) if counts[i] > 1]:
        log.warning("The text tower cannot tell these class names apart: %s.", some(alike))
    return ids


def _tokeniser(checkpoint: Checkpoint, is_clip: bool) -> tuple[Callable[[str], list[int]], int]:
    """Text -> ids, and the id that pads. Checkpoints are saved with one format or the other."""
    file = checkpoint.find("tokenizer.json", "spiece.model")
    if not file:
        raise InputError(
            f"head.prompt needs the tokeniser of {checkpoint.backbone}. Put its tokenizer.json or "
            "spiece.model beside its config.json."
        )
    settings = checkpoint.find("tokenizer_config.json")
    config = Entries.of(settings) if settings else Entries({}, "")
    pad = _CLIP_END if is_clip else config.get("pad_token", "</s>")
    pad = str(pad.get("content") if isinstance(pad, dict) else pad)
    strips = re.fullmatch(r"SiglipTokenizer\w*|None", str(config.get("tokenizer_class")))
    lowers = config.flag("do_lower_case", True)

    def cleaned(words: str) -> str:
        if is_clip:  # Its tokeniser does its own cleaning.
            return words
        words = words.lower() if lowers else words
        return " ".join(words.translate(_NO_PUNCTUATION).split()) if strips else words

    with explained(f"{file} is not a tokeniser", Exception):  # Both libraries raise bare errors.
        if file.suffix == ".json":
            import tokenizers

            library = tokenizers.Tokenizer.from_file(str(file))
            library.no_padding()
            library.no_truncation()
            library.encode_special_tokens = True  # "</s>" in a class name stays text.
            if (padding := library.token_to_id(pad)) is None:
                raise ValueError(f"it lacks the padding {pad}")
            return lambda words: library.encode(cleaned(words)).ids, padding
        import sentencepiece

        pieces = sentencepiece.SentencePieceProcessor(model_file=str(file))
        return lambda words: pieces.encode(cleaned(words), add_eos=True), pieces.piece_to_id(pad)


def _scalar(file: Path, tensors: dict[str, np.ndarray], key: str) -> float:
    value = tensors.pop(key, np.zeros(0)).astype(np.float32)
    if value.size != 1 or not np.isfinite(value).all():
        raise InputError(f"head.prompt needs the text tower, and {file} lacks a finite {key}.")
    return value.item()


def _features(
    file: Path, tensors: dict[str, np.ndarray], text: transformer.Text, ids: np.ndarray
) -> np.ndarray:
    module = transformer.TextTransformer(text)
    keys = _CLIP_KEYS if text.is_clip else _KEYS
    blank = flatten(jax.eval_shape(module.init, jax.random.key(0), ids[:1]))
    shapes = {path: leaf.shape for path, leaf in blank.items()}
    variables = checkpoints.import_strictly(file, tensors, shapes, keys)
    variables, apply, batches = jax.device_put(variables), jax.jit(module.apply), []
    size = min(_BATCH, len(ids))
    bar = progress_bar("Reading the class names", len(ids), "name")
    with bar, jax.default_matmul_precision("highest"):
        for start in range(0, len(ids), size):
            batch = ids[start : start + size]
            full = np.resize(batch, (size, text.length))  # One shape, so one compilation.
            batches.append(np.asarray(apply(variables, full))[: len(batch)])
            bar.update(len(batch))
    return np.concatenate(batches)
