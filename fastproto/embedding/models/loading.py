"""Opening a model by name or from a folder, without running any of its code."""

import importlib.util
import inspect
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from fastproto.embedding.models.base import Pretrained
from fastproto.embedding.models.hub import has_file, not_found
from fastproto.embedding.models.pooling import is_transformers_model
from fastproto.embedding.models.sentences import SentenceEncoder
from fastproto.embedding.models.vision import VisionModel, find_processor
from fastproto.utils.checks import first_few


def load_model(source: str) -> Pretrained:
    """Return the model at a Hugging Face name or in a folder, in float32 on the CPU."""
    _require("transformers")
    from safetensors import SafetensorError

    is_packaged = has_file(source, "modules.json")  # by sentence-transformers
    try:
        # Loading draws random numbers, and must not see the caller's default device.
        with torch.random.fork_rng([]), torch.device("cpu"), _quiet(not is_packaged):
            return wrap_module((_load_sentence_encoder if is_packaged else _load_plain)(source))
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


def _load_plain(source: str) -> nn.Module:
    """Load a model that transformers saved."""
    import transformers

    if not has_file(source, "config.json"):
        raise not_found(source, "there is no config.json there, or the Hub cannot be reached")
    config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
    saved_as = getattr(transformers, (config.architectures or [""])[0], None)
    architecture = saved_as or transformers.MODEL_MAPPING[type(config)]
    if _reads_images(architecture) and not config.is_encoder_decoder:
        return _load_complete(architecture, source)
    if architecture.main_input_name != "input_ids":
        raise ValueError(f"{source} is a {architecture.__name__}, not a text or image encoder")
    module = _load_sentence_encoder(source)
    _load_complete(type(module.transformers_model), source)  # it does not say what it found
    if module.tokenizer.pad_token is None:  # as in GPT-2; padding is masked, so any token serves
        module.tokenizer.pad_token = module.tokenizer.eos_token
    return module


def _load_sentence_encoder(source: str) -> Any:
    _require("sentence_transformers")
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(
        source, device="cpu", trust_remote_code=False, model_kwargs={"dtype": torch.float32}
    )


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


def _require(library: str) -> None:
    if importlib.util.find_spec(library) is None:
        raise ModuleNotFoundError(
            f"pretrained models need {library.replace('_', '-')}; in fastproto's folder, run "
            'pip install ".[embed]"'
        )


@contextmanager
def _quiet(checks_weights: bool) -> Iterator[None]:
    """Hide transformers' bars, and its report on the weights where we check them ourselves."""
    from transformers.utils import logging

    verbosity = logging.get_verbosity()
    hook = logging.set_tqdm_hook(
        lambda bar, args, options: bar(*args, **options | {"disable": True})
    )
    logging.set_verbosity(logging.ERROR if checks_weights else verbosity)
    try:
        yield
    finally:
        logging.set_tqdm_hook(hook)
        logging.set_verbosity(verbosity)
