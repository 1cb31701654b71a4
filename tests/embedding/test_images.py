import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import Image
from training.pictures import patterns, write_folder

import fastproto as fp


def save(image, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)


def assert_same_set(found, expected):
    assert torch.equal(found.images, expected.images)
    assert (
        found.class_names[found.labels].tolist() == expected.class_names[expected.labels].tolist()
    )


def test_every_kind_of_image_has_its_colour(tmp_path):
    palette = Image.new("P", (40, 40), 1)
    palette.putpalette([0, 0, 0, 10, 200, 30])
    kinds = {
        "a.JPG": (Image.new("RGB", (900, 500), (200, 40, 90)), {}, (200, 40, 90)),
        "b.png": (Image.new("L", (9, 31), 77), {}, (77, 77, 77)),
        "c.png": (Image.new("RGBA", (50, 50), (255, 0, 0, 128)), {}, (255, 127, 127)),
        "d.jpg": (Image.new("CMYK", (64, 48), (255, 0, 0, 0)), {}, (0, 255, 255)),
        "e.gif": (palette, {}, (10, 200, 30)),
        "f.png": (palette, {"transparency": 1}, (255, 255, 255)),
        "g.png": (Image.fromarray(np.full((20, 20), 100 * 257, np.uint16)), {}, (100, 100, 100)),
        "h.bmp": (Image.new("1", (1, 1), 1), {}, (255, 255, 255)),
        "i.png": (Image.new("LA", (20, 20), (0, 0)), {}, (255, 255, 255)),
        "nested/j.webp": (Image.new("RGB", (20, 20), (1, 2, 250)), {"lossless": True}, (1, 2, 250)),
    }
    root = tmp_path / "set"
    for name, (image, options, _) in kinds.items():
        save(image, root / "thing" / name, **options)
    for stray in (".DS_Store", "thing/._a.JPG", "thing/Thumbs.db", "notes/a.txt", "__MACOSX/a.png"):
        (root / stray).parent.mkdir(exist_ok=True)
        (root / stray).write_text("not an image")
    images = fp.load_images(root)
    assert images.class_names.tolist() == ["thing"]
    assert images.images.shape == (len(kinds), 84, 84, 3)
    colours = np.array([colour for *_, colour in kinds.values()])
    assert np.abs(images.images.numpy() - colours[:, None, None]).max() <= 2


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif"])
def test_a_photograph_is_turned_upright_and_cropped_to_its_centre(tmp_path, suffix):
    upright = np.zeros((256, 128), np.uint8)
    upright[:48], upright[64:128, :64] = 120, 255
    exif = Image.Exif()
    exif[0x0112] = 6  # stored a quarter turn anticlockwise
    save(Image.fromarray(np.rot90(upright)), tmp_path / "set" / "a" / f"1.{suffix}", exif=exif)
    pixels = fp.load_images(tmp_path / "set", size=16).images.numpy()
    assert pixels.shape == (1, 16, 16, 1)
    np.testing.assert_allclose(pixels[0, 1::13, 2::11, 0], [[255, 0], [0, 0]], atol=6)


def test_corrupt_images_are_all_named_and_nothing_is_cached(tmp_path, private_cache):
    root = write_folder(tmp_path / "set", patterns(each=2))
    first, second = root / "c00" / "0001.png", root / "c05" / "0010.png"
    first.write_bytes(first.read_bytes()[:200])
    second.write_bytes(b"")
    Image.new("I", (4, 4), 200).save(root / "c07" / "deep.tif")
    with pytest.raises(ValueError, match=r"3 images.*deep\.tif \(32-bit") as error:
        fp.load_images(root)
    assert str(first) in str(error.value)
    assert str(second) in str(error.value)
    assert not list(private_cache.glob("*.npy"))


def test_a_folder_is_decoded_once_until_it_changes(tmp_path, monkeypatch, private_cache):
    expected = patterns(each=2)
    root = write_folder(tmp_path / "set", expected)
    assert_same_set(fp.load_images(root), expected)
    with monkeypatch.context() as patch:
        patch.delattr(Image, "open")
        assert_same_set(fp.load_images(root), expected)
        assert_same_set(fp.load_images(root, size=16), expected)  # as `extract` asks for it
    assert fp.load_images(root, size=(8, 12)).size == (8, 12)
    Image.new("RGB", (16, 16)).save(root / "c00" / "0000.png")
    assert fp.load_images(root).images[0].max() == 0
    assert len(list(private_cache.glob("*.npy"))) == 2  # one for each size


def test_folders_of_parts_give_the_split(tmp_path):
    expected = patterns(each=1)
    root = write_folder(tmp_path / "set", expected, with_split=True)
    (root / "val").rename(root / "Validation")
    found = fp.load_images("miniImageNet", root=root)
    assert (found.name, found.size) == ("mini-imagenet", (84, 84))
    assert sorted(zip(found.class_names, found.split, strict=True)) == list(
        zip(expected.class_names, expected.split, strict=True)
    )
    save(Image.new("L", (4, 4)), root / "extra" / "1.png")
    with pytest.raises(ValueError, match="also has images in extra"):
        fp.load_images(root)
    (root / "extra").rename(root / "test" / "c00")
    with pytest.raises(ValueError, match="more than one part: c00"):
        fp.load_images(root)


def test_a_class_may_be_called_train(tmp_path):
    for name in ("bus", "train"):
        save(Image.new("L", (4, 4)), tmp_path / "set" / name / "1.png")
    images = fp.load_images(tmp_path / "set")
    assert (images.class_names.tolist(), images.split) == (["bus", "train"], None)


def test_mini_imagenet_is_read_from_its_tables(tmp_path):
    root = tmp_path / "set"
    for level, part in enumerate(("train", "val", "test")):
        save(Image.new("L", (90, 90), level), root / "images" / f"{part}.png")
        (root / f"{part}.csv").write_text(f"filename,label\n{part}.png,00{level}\n")
    images = fp.load_images("mini-imagenet", root=root)
    assert images.class_names.tolist() == ["000", "001", "002"]
    assert images.split.tolist() == ["train", "val", "test"]
    assert images.images[:, 0, 0, 0].tolist() == [0, 1, 2]
    (root / "images" / "val.png").unlink()
    with pytest.raises(FileNotFoundError, match=r"val\.png"):
        fp.load_images(root)


def test_an_npz_keeps_everything(tmp_path):
    expected = patterns()
    expected.save(tmp_path / "set.npz")
    found = fp.load_images(tmp_path / "set.npz")
    assert_same_set(found, expected)
    assert found.fingerprint() == expected.fingerprint()


GREY = np.zeros((2, 4, 4), np.uint8)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"features": GREY, "labels": [0, 1]}, "needs 'images'"),
        ({"images": GREY / 255, "labels": [0, 1]}, "must be uint8"),
        ({"images": np.zeros((2, 3, 4, 4), np.uint8), "labels": [0, 1]}, "must have shape"),
        ({"images": GREY, "labels": [0]}, "2 images, but 1 labels"),
        ({"images": GREY, "labels": [0, -1], "class_names": ["a", "b"]}, "index it"),
        ({"images": GREY, "labels": [0, 1], "split": ["train", "novel"]}, "not novel"),
        ({"images": GREY, "labels": np.array([{}, {}])}, "one integer or string a row"),
    ],
)
def test_a_bad_npz_is_explained(tmp_path, arrays, message):
    np.savez(tmp_path / "bad.npz", **arrays)
    with pytest.raises(ValueError, match=f"bad.npz.*{message}"):
        fp.load_images(tmp_path / "bad.npz")


def test_missing_data_is_explained(tmp_path):
    with pytest.raises(FileNotFoundError, match="cifar-fs, fc100"):
        fp.load_images(str(tmp_path / "cifar"))
    with pytest.raises(ValueError, match="no folders of images"):
        fp.load_images(tmp_path)
    with pytest.raises(ValueError, match="your own copy"):
        fp.load_images("tiered-imagenet")


@pytest.mark.parametrize(
    ("classes", "parts"), [(100, [64, 16, 20]), (6, [2, 2, 2]), (5, [3, 0, 2])]
)
def test_held_out_classes_depend_only_on_the_names(classes, parts):
    names, pixels = [f"n{c}" for c in range(classes)], np.zeros((classes, 1, 1), np.uint8)
    forward, backward = (
        fp.ImageSet(pixels, order).with_held_out_classes() for order in (names, names[::-1])
    )
    assert [len(forward.rows(part)) for part in ("train", "val", "test")] == parts
    assert forward.split.tolist() == backward.split.tolist()[::-1]


def test_rotations_are_classes_in_the_same_part():
    images = patterns(each=2)
    turned = images.with_rotations()
    assert len(turned.class_names) == 4 * len(images.class_names)
    place = turned.class_names.tolist().index("c09@270")
    assert turned.split[place] == "val"
    expected = np.rot90(images.images[images.labels == 9].numpy(), 3, (1, 2))
    np.testing.assert_array_equal(turned.images[turned.labels == place], expected)


def write_deep_png(path, values):
    """Pillow cannot write 16-bit colour."""

    def chunk(kind, body):
        return (
            struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
        )

    height, width, channels = values.shape
    header = struct.pack(">IIBBBBB", width, height, 16, {1: 0, 3: 2, 4: 6}[channels], 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values))
    path.parent.mkdir(parents=True, exist_ok=True)
    chunks = chunk(b"IHDR", header) + chunk(b"IDAT", rows) + chunk(b"IEND", b"")
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + chunks)


@pytest.mark.parametrize("kind", ["grey.png", "grey.tif", "rgb.png", "rgba.png"])
@pytest.mark.parametrize("bits", [8, 10, 12, 16])
def test_sixteen_bit_files_keep_their_levels_and_their_relative_brightness(bits, kind, tmp_path):
    ramp = np.arange(256, dtype=np.uint16).reshape(16, 16, 1)
    ramp = ramp if kind.startswith("grey") else np.dstack([ramp, ramp[::-1], ramp[:, ::-1]])
    for name, levels in (("bright", ramp), ("dark", ramp // 8)):
        values, path = levels << (bits - 8), tmp_path / "set" / name / kind
        if kind == "grey.tif":
            save(Image.fromarray(values[..., 0]), path)
        else:
            opaque = [np.full((16, 16), 65535)] * (kind == "rgba.png")
            write_deep_png(path, np.dstack([values, *opaque]))
    images = fp.load_images(tmp_path / "set")
    assert images.bits == bits
    np.testing.assert_array_equal(images.images, [ramp, ramp // 8])
    if bits == 12:
        np.testing.assert_array_equal(
            fp.load_images(tmp_path / "set", bits=14).images[0], ramp // 4
        )
        with pytest.raises(ValueError, match=r"bright.*reach 4,080, more than the 10 bits"):
            fp.load_images(tmp_path / "set", bits=10)
