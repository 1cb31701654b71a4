"""Where a transformers model puts the features of an image."""

import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn


def is_transformers_model(module: object) -> bool:
    """Answer without importing transformers, which is optional and slow to load."""
    loaded = sys.modules.get("transformers.modeling_utils")
    return loaded is not None and isinstance(module, loaded.PreTrainedModel)


def image_features(model: Any, inputs: Mapping[str, Tensor]) -> Tensor:
    """Return the features [B, D] for `inputs`, which hold "pixel_values" [B, C, H, W]."""
    if hasattr(model, "get_text_features"):  # CLIP, SigLIP and their kind
        return model.get_image_features(**inputs, return_dict=True).pooler_output
    tower = _without_head(model)
    if tower.config.model_type == "vit_mae":
        output = _unmasked(tower, inputs)
    else:
        output = tower(**inputs, return_dict=True)
    if output.get("image_embeds") is not None:
        return output["image_embeds"]
    # ViT's pooler is a dense layer that most checkpoints leave random. Other poolers average.
    is_dense = isinstance(getattr(getattr(tower, "pooler", None), "dense", None), nn.Linear)
    if output.get("pooler_output") is not None and not is_dense:
        return output["pooler_output"].flatten(1)
    hidden = output.get("last_hidden_state")
    if hidden is None:
        raise TypeError(f"{type(model).__name__} returns {list(output)}, and no image features")
    if hidden.ndim == 4:  # maps [B, D, H, W]
        return hidden.mean((2, 3))
    has_class_token = hasattr(getattr(tower, "embeddings", None), "cls_token")
    return hidden[:, 0] if has_class_token else hidden.mean(1)


def _without_head(model: Any) -> Any:
    """Return the network below a classifier or a decoder."""
    if hasattr(model, "classifier") and hasattr(model, "vision_model"):
        return model.vision_model
    return model.base_model if is_transformers_model(model.base_model) else model


def _unmasked(mae: Any, inputs: Mapping[str, Tensor]) -> Any:
    """Run ViT-MAE on every patch in order. Left alone, it keeps a random quarter, even in eval."""
    pixels, config = inputs["pixel_values"], mae.config
    patches = torch.arange(mae.embeddings.patch_embeddings.num_patches, device=pixels.device)
    ratio, config.mask_ratio = config.mask_ratio, 0.0
    try:
        return mae(**inputs, noise=patches.expand(len(pixels), -1), return_dict=True)
    finally:
        config.mask_ratio = ratio
