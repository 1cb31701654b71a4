"""Each kind of image model, by `embed` and by `extract`, against its documented use."""

import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from training.pictures import patterns, quick_run

import fastproto as fp

hf = pytest.importorskip("transformers")

DOCUMENTED = {
    "dinov2": lambda model, inputs: model(**inputs).pooler_output,
    "vit": lambda model, inputs: model(**inputs).last_hidden_state[:, 0],
    "mae": lambda model, inputs: model(**inputs).last_hidden_state[:, 0],
    "resnet": lambda model, inputs: model(**inputs).pooler_output.flatten(1),
    "clip": lambda model, inputs: model.get_image_features(**inputs).pooler_output,
    "siglip": lambda model, inputs: model.get_image_features(**inputs).pooler_output,
}
NAMES = ["cat/1.png", "cat/2.jpg", "sea_lion/1.png", "sea_lion/deep/2.png", "sea_lion/deep/3.png"]


@pytest.fixture
def photos(tmp_path):
    rng = np.random.default_rng(0)
    for name, shape in zip(
        NAMES, [(9, 9, 3), (200, 150, 3), (50, 70), (20, 31, 3), (3, 3, 3)], strict=True
    ):
        (tmp_path / "photos" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(256, size=shape, dtype=np.uint8)).save(
            tmp_path / "photos" / name
        )
    return tmp_path / "photos"


@torch.no_grad()
def documented(kind, source, photos):
    model = hf.AutoModel.from_pretrained(source, **({"mask_ratio": 0.0} if kind == "mae" else {}))
    images = [Image.open(photos / name).convert("RGB") for name in NAMES]
    processor = hf.AutoImageProcessor.from_pretrained(source)
    inputs = processor(images, return_tensors="pt", input_data_format="channels_last")
    return DOCUMENTED[kind](model, inputs)


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("kind", DOCUMENTED)
def test_both_routes_give_the_documented_vectors(kind, tiny, photos, hardware):
    expected = documented(kind, tiny(kind), photos)
    assert torch.pdist(expected).min() > 1e-3
    bank = fp.embed(photos, tiny(kind), device=hardware)
    assert_close(bank.features, expected)
    assert (bank.ids.tolist(), bank.model) == (NAMES, str(tiny(kind)))
    assert bank.labels.tolist() == [name.split("/")[0] for name in NAMES]
    assert (bank.class_embeddings is None) == (kind not in ("clip", "siglip"))

    saved_as = getattr(hf, hf.AutoConfig.from_pretrained(tiny(kind)).architectures[0])
    for module in (loader.from_pretrained(tiny(kind)) for loader in (hf.AutoModel, saved_as)):
        assert_close(fp.extract(module, photos, batch_size=2, device=hardware).features, expected)
        assert getattr(module.config, "mask_ratio", 0.75) == 0.75


@pytest.mark.parametrize(("kind", "padding"), [("clip", True), ("siglip", "max_length")])
def test_class_names_go_through_the_text_tower(kind, padding, tiny, photos):
    texts = ["a photo of a cat.", "a seal"]
    words = hf.AutoTokenizer.from_pretrained(tiny(kind))
    inputs = words(texts, padding=padding, max_length=48, truncation=True, return_tensors="pt")
    expected = hf.AutoModel.from_pretrained(tiny(kind)).get_text_features(**inputs).pooler_output
    vectors = fp.embed(photos, tiny(kind), class_texts={"sea_lion": "a seal"}).class_embeddings
    assert_close(torch.stack([vectors["cat"], vectors["sea_lion"]]), expected)
    assert_close(fp.embed(texts, tiny(kind), batch_size=1).features, expected)


def test_a_text_tower_without_its_tokenizer_is_not_used(tiny, photos, tmp_path):
    model = shutil.copytree(tiny("clip"), tmp_path / "m", ignore=shutil.ignore_patterns("token*"))
    assert fp.embed(photos, model).class_embeddings is None


def test_images_may_come_in_any_form(tiny, photos):
    model, expected = tiny("dinov2"), documented("dinov2", tiny("dinov2"), photos)
    (table := photos / "list.csv").write_text(
        "\n".join(["photo,label", *(f"{x},a" for x in NAMES)])
    )
    paths = [photos / name for name in NAMES]
    for data in (paths, [*map(str, paths)], [*map(Image.open, paths)], table):
        assert_close(fp.embed(data, model).features, expected)
    for data, rows, ids in [
        (photos / "cat", slice(0, 2), ["1.png", "2.jpg"]),
        (photos / "cat" / "2.jpg", slice(1, 2), ["2.jpg"]),
    ]:
        bank = fp.embed(data, model)
        assert (bank.has_labels, bank.ids.tolist()) == (False, ids)
        assert_close(bank.features, expected[rows])
    images = patterns(each=1)
    with torch.device("meta"):
        bank = fp.embed(images, model, device="cpu")
    assert bank.split == images.parts()
    assert_close(
        bank.features, fp.embed([*map(Image.fromarray, images.images.numpy())], model).features
    )


def test_no_image_is_passed_over(tiny, photos):
    shutil.copy(photos / NAMES[0], photos / "loose.png")
    with pytest.raises(ValueError, match=r"images in none of them: loose\.png"):
        fp.embed(photos, tiny("vit"))
    assert fp.embed(photos, tiny("vit"), labels=False).ids.tolist() == ["loose.png", *NAMES]
    (photos / "loose.png").unlink()
    for damaged in (b"", (photos / NAMES[1]).read_bytes()[:2000]):
        (photos / NAMES[1]).write_bytes(damaged)
        with pytest.raises(ValueError, match=r"cannot be read: .*cat/2\.jpg"):
            fp.embed(photos, tiny("vit"))


def test_the_bank_records_the_depth_of_sixteen_bit_images(tiny, tmp_path):
    ramp = np.arange(256, dtype=np.uint16).reshape(16, 16)
    for name, values in (("bright.png", 16 * ramp), ("dark.png", ramp)):
        Image.fromarray(values).save(tmp_path / name)
    bank = fp.embed(tmp_path, tiny("vit"))
    assert bank.model == f"{tiny('vit')}(bits=12)"
    assert_close(fp.embed(tmp_path / "dark.png", bank.model).features, bank.features[1:])


def test_extract_follows_a_given_size_or_normalisation_and_completes_the_other(tiny):
    images, module = patterns(each=1), hf.AutoModel.from_pretrained(tiny("dinov2"))
    processor, seen = hf.AutoImageProcessor.from_pretrained(tiny("dinov2")), []
    module.register_forward_pre_hook(
        lambda _, __, x: seen.append(x["pixel_values"]), with_kwargs=True
    )
    fp.extract(module, images, normalize=(-1, 1), batch_size=16, device="cpu")
    assert seen[-1].shape[2:] == (32, 32)
    assert seen[-1].min() >= 1
    fp.extract(module, images, size=16, device="cpu")
    mean, std = torch.tensor([processor.image_mean, processor.image_std])
    assert_close(seen[-1].permute(0, 2, 3, 1), (images.images / 255 - mean) / std)


def test_extract_asks_for_what_a_model_without_a_processor_does_not_record(tiny, tmp_path):
    hf.AutoModel.from_pretrained(tiny("resnet")).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="pass size="):
        fp.extract(hf.AutoModel.from_pretrained(tmp_path), patterns(each=1), normalize="imagenet")
    with pytest.raises(ValueError, match=r"no preprocessor_config\.json"):
        fp.embed(patterns(each=1), tmp_path)


@pytest.mark.parametrize("kind", ["mae", "siglip"])
def test_a_pretrained_model_is_fine_tuned_at_its_own_size(kind, tiny, tmp_path):
    images, module = patterns(each=4), hf.AutoModel.from_pretrained(tiny(kind))
    run = quick_run(images, tmp_path, backbone=module, episodes=2)
    assert (run.recipe.size, run.recipe.normalize) == ((32, 32), ((0.5,) * 3,) * 2)
    reopened = fp.load_run(tmp_path, hf.AutoModel.from_pretrained(tiny(kind)))
    assert torch.equal(*(fp.extract(each, images).features for each in (run, reopened)))


def test_the_real_dinov2(real, photos):
    name = real("facebook/dinov2-small")
    assert_close(fp.embed(photos, name).features, documented("dinov2", name, photos))
