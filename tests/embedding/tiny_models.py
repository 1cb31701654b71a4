"""Hugging Face models with a few thousand random weights, saved as users' are."""

import string

import torch
import transformers as hf
from sentence_transformers import SentenceTransformer

LAYERS = {
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 16,
}
VISION = LAYERS | {"image_size": 32, "patch_size": 8, "initializer_range": 0.2}
LETTERS = [*string.ascii_lowercase, *string.digits, ".", ":"]
TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *LETTERS, *(f"##{x}" for x in LETTERS)]
TEXT = LAYERS | {"vocab_size": len(TOKENS), "max_position_embeddings": 48, "pad_token_id": 0}
SPECIAL = {"bos_token_id": 2, "eos_token_id": 3}
SQUARE = {"height": 32, "width": 32}
CROPPED = {"size": {"shortest_edge": 40}, "crop_size": SQUARE}


def tokenizer(**options):
    return hf.BertTokenizer({token: place for place, token in enumerate(TOKENS)}, **options)


def bert():
    return hf.BertForMaskedLM(hf.BertConfig(**TEXT)), tokenizer()


def dinov2():
    return hf.Dinov2Model(hf.Dinov2Config(**VISION)), hf.BitImageProcessorPil(**CROPPED)


def vit():
    model = hf.ViTForImageClassification(hf.ViTConfig(**VISION))
    return model, hf.ViTImageProcessorPil(size=SQUARE)


def mae():
    decoder = {f"decoder_{name}": value for name, value in LAYERS.items()}
    model = hf.ViTMAEForPreTraining(hf.ViTMAEConfig(**VISION, **decoder))
    return model, hf.ViTImageProcessorPil(size=SQUARE)


def resnet():
    config = hf.ResNetConfig(embedding_size=8, hidden_sizes=[16], depths=[1])
    processor = hf.ConvNextImageProcessorPil(size={"shortest_edge": 32})
    return hf.ResNetForImageClassification(config), processor


def clip():
    config = hf.CLIPConfig(text_config=TEXT | SPECIAL, vision_config=VISION, projection_dim=12)
    words = tokenizer(model_input_names=["input_ids", "attention_mask"])
    return hf.CLIPModel(config), hf.CLIPImageProcessorPil(**CROPPED), words


def siglip():
    model = hf.SiglipModel(hf.SiglipConfig(text_config=TEXT | SPECIAL, vision_config=VISION))
    return (
        model,
        hf.SiglipImageProcessorPil(size=SQUARE),
        tokenizer(model_input_names=["input_ids"]),
    )


def save(name, folder):
    """Save the model that the function of this name makes, or "prompted": a sentence encoder."""
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        for part in globals()["bert" if name == "prompted" else name]():
            part.save_pretrained(folder)
    if name == "prompted":
        prompts = {"query": "find: ", "topic": "topic: "}
        model = SentenceTransformer(str(folder), prompts=prompts, default_prompt_name="topic")
        model.save(str(folder), create_model_card=False)
    return folder
