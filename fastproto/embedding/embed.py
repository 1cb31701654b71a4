"""Texts or images to a bank of features, through a pretrained model."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor, nn

from fastproto.data.arrays import Labels
from fastproto.data.bank import FeatureBank
from fastproto.data.labels import ClassIndex, label_array, match_labels
from fastproto.embedding.extraction import encode_batches
from fastproto.embedding.hardware import check_precision, inference, lent_to
from fastproto.embedding.inputs import Inputs, RawData, read_inputs
from fastproto.embedding.models.base import Batch, Pretrained
from fastproto.embedding.models.loading import load_model, wrap_module
from fastproto.embedding.models.names import ModelName
from fastproto.embedding.pixels import check_bits, flatten, map_files, read_image, survey_files
from fastproto.utils.checks import first_few, whole_number
from fastproto.utils.distributed import choose_device

CAPTION = "a photo of a {}."  # how a class's name is put to a model of images and text
_CPU_IMAGES, _GPU_IMAGES = 12, 64  # at once


def embed(
    data: RawData | Inputs,
    model: str | os.PathLike[str] | nn.Module,
    *,
    labels: Labels | Literal[False] | None = None,
    text_column: str | None = None,
    label_column: str | None = None,
    id_column: str | None = None,
    encoding: str | None = None,
    prompt: str | None = None,
    class_texts: Mapping[Any, str] | None = None,
    bits: int | None = None,
    batch_size: int | None = None,
    precision: str = "float32",
    device: str | torch.device | None = None,
    progress: bool = True,
) -> FeatureBank:
    """Embed texts or images with a pretrained model's own preprocessing, pooling and prompt.

    Args:
        data: a table with a text column (a file or a DataFrame), a .txt file of lines, a list of
            strings, a folder of images with or without class folders, a list of images or their
            paths, or an image set.
        model: a Hugging Face name, a folder, or another bank's `model`. None of its code is run.
            It may also be a loaded SentenceTransformer or transformers image model, for which the
            bank records no name.
        labels: [n], in place of the data's own; or False for none.
        text_column, label_column, id_column, encoding: how to read a table.
        prompt: what to put before each text, in place of the model's own; "" for nothing.
        class_texts: {label: a description}, to embed in place of those classes' names.
        bits: how many bits of 16-bit images are in use. The default is the fewest of 8, 10, 12,
            14 and 16 that hold them all.
        batch_size: the most rows at once. It changes the features only by rounding.
        precision: "float32" or "bfloat16".
        device: the default is a GPU if there is one.
        progress: show a bar.

    Returns:
        A float32 bank on the CPU, in the data's order, with its labels, its ids or file names,
        the model's name and, if the model reads text, the embeddings of the class names.

    Raises:
        ValueError: a text is empty, an image is damaged, or the model does not read such data.
        FileNotFoundError: the data or the model is not found.
        ImportError: the `embed` extra is not installed.

    Example:
        >>> bank = fp.embed("texts.csv", "sentence-transformers/all-MiniLM-L6-v2")
        >>> print(fp.evaluate(bank))
    """
    target, precision = choose_device(device), check_precision(precision)
    batch_size = None if batch_size is None else whole_number("batch_size", batch_size)
    columns = {"text_column": text_column, "label_column": label_column, "id_column": id_column}
    inputs = (
        data
        if isinstance(data, Inputs)
        else read_inputs(data, labels, **columns, encoding=encoding)
    )
    descriptions = _class_descriptions(inputs, class_texts or {})
    if isinstance(model, str | os.PathLike):
        name = ModelName.parse(model)
        pretrained, prompt = load_model(name.source), name.prompt if prompt is None else prompt
    else:
        name, pretrained = ModelName(""), wrap_module(model)
    called = f"the model {name.source or type(model).__name__}"
    if not pretrained.reads(inputs.modality):
        reads, has = ("text", "images") if inputs.modality == "image" else ("images", "text")
        raise ValueError(f"{called} reads {reads}, but the data is {has}")
    if class_texts and not pretrained.reads("text"):
        raise ValueError(f"{called} reads no text, so it cannot embed class_texts")
    if prompt is not None and inputs.modality == "image":
        raise ValueError("a prompt goes before texts, but the data is images")
    prompt = pretrained.prompt if prompt is None else prompt
    bits = bit_depth(inputs, name.bits if bits is None else bits)

    with lent_to(target, pretrained.module), inference(pretrained.module, target, precision):
        vectors = None
        if descriptions and pretrained.reads("text"):
            rows = _embed_texts(pretrained, [*descriptions.values()], prompt, target, batch_size)
            vectors = dict(zip(descriptions, rows, strict=True))
        if inputs.modality == "text":
            features = _embed_texts(pretrained, inputs.items, prompt, target, batch_size, progress)
        else:
            features = embed_images(pretrained, inputs.items, bits, target, batch_size, progress)
    name = ModelName(name.source, None if prompt == pretrained.prompt else prompt, bits)
    return inputs.bank(features, model=str(name) if name.source else None, class_embeddings=vectors)


def bit_depth(inputs: Inputs, asked: int | None) -> int | None:
    """Return the depth at which to read any 16-bit files among the inputs."""
    if asked is None and isinstance(inputs.items[0], Path):
        return survey_files(inputs.items).bits
    return check_bits(asked)


def embed_images(
    model: Pretrained,
    images: Sequence[Any],
    bits: int | None,
    device: torch.device,
    batch_size: int | None,
    progress: bool,
) -> Tensor:
    """Return the features [n, D] of `Inputs.items`, each given to the model at its full size."""

    def prepare(indices: np.ndarray) -> Batch:
        chosen = [images[index] for index in indices]
        if isinstance(chosen[0], Path):
            return model.prepare_images([*map_files(lambda x: read_image(x, "RGB", bits), chosen)])
        if isinstance(chosen[0], np.ndarray):
            chosen = [Image.fromarray(x[..., 0] if x.shape[2] == 1 else x) for x in chosen]
        return model.prepare_images([flatten(ImageOps.exif_transpose(x), "RGB") for x in chosen])

    if batch_size is None:
        batch_size = _CPU_IMAGES if device.type == "cpu" else _GPU_IMAGES
    order = np.arange(len(images))
    return encode_batches(order, batch_size, prepare, lambda x: model.encode(x, device), progress)


def _embed_texts(
    model: Pretrained,
    texts: Sequence[str],
    prompt: str,
    device: torch.device,
    batch_size: int | None,
    progress: bool = False,
) -> Tensor:
    """Embed each distinct text once, the longest first, so that batches have little padding."""
    places: dict[str, int] = {}
    rows = np.array([places.setdefault(text, len(places)) for text in texts])
    distinct = list(places)
    features = encode_batches(
        np.argsort([-len(text) for text in distinct], kind="stable"),
        model.texts_at_once(batch_size),
        lambda indices: model.prepare_texts([distinct[index] for index in indices], prompt),
        lambda batch: model.encode(batch, device),
        progress,
    )
    return features if len(distinct) == len(texts) else features[torch.from_numpy(rows)]


def _class_descriptions(inputs: Inputs, given: Mapping[Any, str]) -> dict[Any, str]:
    """Return the text to embed for each class, or nothing if some class is only a number."""
    classes = (
        label_array([]) if inputs.labels is None else ClassIndex.from_labels(inputs.labels).names
    )
    template = CAPTION if inputs.modality == "image" else "{}"
    texts = {
        label: template.format(label.replace("_", " "))
        for label in classes.tolist()
        if isinstance(label, str) and any(map(str.isalpha, label))
    }
    places = match_labels(label_array(list(given)), classes).tolist() if given else []
    for (label, text), place in zip(given.items(), places, strict=True):
        if place < 0 or not isinstance(text, str) or not text.strip():
            raise ValueError(
                f"class_texts must map the data's labels to text, not {label!r} to {text!r}"
            )
        texts[classes.tolist()[place]] = text
    if (unnamed := [label for label in classes.tolist() if label not in texts]) and given:
        raise ValueError(f"class_texts has no text for {first_few(unnamed, len(unnamed))}")
    return {} if unnamed else {label: texts[label] for label in classes.tolist()}
