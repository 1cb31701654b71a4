"""Opening a model by name or from a folder, without running any of its code."""

import importlib.util
import inspect
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fastproto.embedding.models.base import Pretrained
from fastproto.embedding.models.pooling import is_transformers_model
from fastproto.embedding.models.sentences import SentenceEncoder
from fastproto.embedding.models.vision import VisionModel, find_processor
from fastproto.utils.checks import first_few


def load_model(source: str) -> Pretrained:
    """Return the model at a Hugging Face name or in a folder, in float32 on the CPU."""
    _require("transformers")
    from safetensors import SafetensorError

    try:
        # Loading draws random numbers, and must not see the caller's default device.
        with torch.random.fork_rng([]), torch.device("cpu"), _without_weight_bars():
            return wrap_module(_load_module(source))
    except (SafetensorError, RuntimeError) as error:
        raise ValueError(f"the weights of the model {source} cannot be read: {error}") from None
    except ValueError as error:
        if "trust_remote_code" not in str(error):
            raise
        raise ValueError(
            f"the model {source} needs code from its repository, which fastproto never runs. "
            "If you trust it, load it yourself and pass the loaded model to fastproto.embed"
        ) from None


def wrap_module(module: nn.Module) -> Pretrained:
    """Return a loaded SentenceTransformer or transformers image model with its preprocessing."""
    library = sys.modules.get("sentence_transformers")
    if library is not None and isinstance(module, library.SentenceTransformer):
        return SentenceEncoder(module)
    if not is_transformers_model(module) or not _reads_images(type(module)):
        raise TypeError(
            "model must be a Hugging Face name, a folder, a SentenceTransformer or a transformers "
            f"image model, not a {type(module).__name__}; fastproto.extract takes other modules"
        )
    if (processor := find_processor(module)) is None:
        raise ValueError(
            f"the model {module.name_or_path} has no preprocessor_config.json to say what images "
            "it reads. Save its processor beside it, or give fastproto.extract size= and normalize="
        )
    return VisionModel(module, processor)


def _load_module(source: str) -> nn.Module:
    import transformers

    is_packaged = _has_file(source, "modules.json")  # saved by sentence-transformers
    if not is_packaged:
        if not _has_file(source, "config.json"):
            raise _not_found(source, "it has no config.json, or cannot be reached")
        config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
        saved_as = getattr(transformers, (config.architectures or [""])[0], None)
        architecture = saved_as or transformers.MODEL_MAPPING[type(config)]
        if _reads_images(architecture) and not config.is_encoder_decoder:
            return _load_complete(architecture, source)
        if architecture.main_input_name != "input_ids":
            raise ValueError(f"{source} is a {architecture.__name__}, not a text or image encoder")

    _require("sentence_transformers")
    from sentence_transformers import SentenceTransformer

    module = SentenceTransformer(
        source, device="cpu", trust_remote_code=False, model_kwargs={"dtype": torch.float32}
    )
    if not is_packaged:  # sentence-transformers does not say which weights it found
        _load_complete(type(module.transformers_model), source)
    return module


def _reads_images(architecture: Any) -> bool:
    return "pixel_values" in inspect.signature(architecture.forward).parameters


def _load_complete(architecture: Any, source: str) -> nn.Module:
    """Refuse a checkpoint that leaves weights random, unless the features do not use them."""
    module, report = architecture.from_pretrained(
        source, dtype=torch.float32, output_loading_info=True
    )
    unused = ("pooler.", "mask_token")
    if missing := sorted(
        key for key in report["missing_keys"] if not any(x in key for x in unused)
    ):
        raise ValueError(
            f"the model {source} has no weights for {first_few(missing, len(missing))}, "
            "so its features would be random"
        )
    return module


def _has_file(source: str, name: str) -> bool:
    from huggingface_hub import errors, hf_hub_download

    if os.path.exists(source):
        return Path(source, name).is_file()
    try:
        hf_hub_download(source, name)
    except errors.EntryNotFoundError:
        return False
    except errors.HFValidationError:
        raise _not_found(source, "there is no such folder") from None
    except errors.HfHubHTTPError as error:
        raise _not_found(source, f"the Hub answered {error.response.status_code}") from None
    return True


def _not_found(source: str, reason: str) -> FileNotFoundError:
    return FileNotFoundError(
        f"the model {source} was not found: {reason}. Give a folder from save_pretrained, or a "
        "Hugging Face name with its owner, such as sentence-transformers/all-MiniLM-L6-v2"
    )


def _require(library: str) -> None:
    if importlib.util.find_spec(library) is None:
        raise ModuleNotFoundError(
            f"pretrained models need {library.replace('_', '-')}; in fastproto's folder, run "
            'pip install ".[embed]"'
        )


@contextmanager
def _without_weight_bars() -> Iterator[None]:
    """transformers draws a bar for each load, even into a log file."""
    from transformers.utils import logging

    previous = logging.set_tqdm_hook(
        lambda bar, args, options: bar(*args, **options | {"disable": True})
    )
    try:
        yield
    finally:
        logging.set_tqdm_hook(previous)
