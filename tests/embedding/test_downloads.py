import functools
import hashlib
import io
import json
import tarfile
import threading
import zipfile
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest
from PIL import Image

import fastproto as fp
from fastproto.embedding import downloads


@pytest.fixture
def serve(tmp_path, monkeypatch):
    """Serves files from this machine as a set's archives, and returns the list of requests."""
    requests = []

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            requests.append(self.path)

    server = HTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path))
    threading.Thread(target=server.serve_forever, args=[0.01]).start()
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    def publish(constant, *paths):
        address = f"http://127.0.0.1:{server.server_port}"
        sums = {
            f"{address}/{p.name}": f"md5:{hashlib.md5(p.read_bytes()).hexdigest()}" for p in paths
        }
        monkeypatch.setattr(downloads, constant, sums)
        return requests

    yield publish
    server.shutdown()
    server.server_close()


def cifar_archive(folder, names):
    """Two images a class, one in each file; returns the path and the pixels [2, C, 32, 32, 3]."""
    planes = np.random.default_rng(0).integers(256, size=(2, len(names), 3, 32, 32), dtype=np.uint8)
    files = {"fine_label_names.txt": "\n".join(names).encode() + b"\n"}
    for name, images in zip(("train.bin", "test.bin"), planes, strict=True):
        files[name] = b"".join(bytes([9, c]) + image.tobytes() for c, image in enumerate(images))
    path = folder / "cifar-100-binary.tar.gz"
    with tarfile.open(path, "w:gz") as archive:
        for name, contents in files.items():
            member = tarfile.TarInfo(f"cifar-100-binary/{name}")
            member.size = len(contents)
            archive.addfile(member, io.BytesIO(contents))
    return path, planes.transpose(0, 1, 3, 4, 2)


def omniglot_archive(path, characters):
    drawing = Image.new("1", (105, 105), 1)
    drawing.paste(0, (0, 0, 105, 30))  # ink along the top
    with zipfile.ZipFile(path, "w") as archive:
        for character in characters:
            for number in (1, 2):
                with archive.open(f"{path.stem}/{character}/{number}.png", "w") as file:
                    drawing.save(file, "PNG")
    return path


def test_cifar_is_downloaded_once_for_both_splits(tmp_path, serve):
    path, pixels = cifar_archive(tmp_path, ["apple", "baby", "bear", "beaver", "bed"])
    requests = serve("CIFAR100", path)
    cifar_fs, fc100 = fp.load_images("CIFAR-FS"), fp.load_images("fc100")
    assert len(requests) == 1
    assert cifar_fs.split.tolist() == ["train", "test", "train", "val", "test"]
    assert fc100.split.tolist() == ["train", "test", "val", "test", "train"]
    np.testing.assert_array_equal(cifar_fs.images[cifar_fs.labels == 3], pixels[:, 3])
    assert fp.load_images("fc100", root=tmp_path).fingerprint() == fc100.fingerprint()
    assert len(requests) == 1


def test_a_failed_download_is_explained_and_not_kept(tmp_path, serve, private_cache):
    path, _ = cifar_archive(tmp_path, ["apple", "baby"])
    serve("CIFAR100", path)
    path.write_bytes(path.read_bytes()[:-50])
    with pytest.raises(OSError, match=r"MD5 hash.*give it as the root"):
        fp.load_images("cifar-fs")
    assert all(file.suffix == ".lock" for file in private_cache.iterdir())
    with pytest.raises(ValueError, match="not CIFAR-100's binary archive"):
        fp.load_images("cifar-fs", root=path)
    path.unlink()
    with pytest.raises(OSError, match="404"):
        fp.load_images("cifar-fs")


def test_omniglot_has_vinyals_split_and_white_ink(tmp_path, serve):
    characters = ["Armenian/character01", "Gurmukhi/character41", "Gurmukhi/character42"]
    archives = [
        omniglot_archive(tmp_path / "images_background.zip", characters[:1]),
        omniglot_archive(tmp_path / "images_evaluation.zip", characters[1:]),
    ]
    serve("OMNIGLOT", *archives)
    images = fp.load_images("omniglot")
    assert images.class_names.tolist() == characters
    assert images.split.tolist() == ["train", "train", "test"]
    assert fp.load_images("omniglot-val").split.tolist() == ["val", "train", "test"]
    assert images.images[0, :, 0, 0].tolist() == [255] * 8 + [0] * 20
    for archive in archives:
        with zipfile.ZipFile(archive) as files:
            files.extractall(tmp_path / "unpacked")
    unpacked = fp.load_images("omniglot", root=tmp_path / "unpacked")
    assert unpacked.fingerprint() == images.fingerprint()
    assert len(fp.extract(fp.build_backbone("conv4", 1), images).classes) == 4 * len(characters)


def test_real_omniglot_has_the_usual_pixels_and_split(shared_data):
    whole = fp.load_images(shared_data / "omniglot28.npz")
    named = fp.load_images("omniglot-val", root=shared_data / "omniglot28.npz")
    assert named.split.tolist() == whole.split.tolist()
    sample = fp.load_images("omniglot", root=shared_data / "omniglot_sample_105.zip")
    chosen = np.isin(whole.class_names[whole.labels], sample.class_names)
    np.testing.assert_array_equal(sample.images, whole.images[chosen])


@pytest.mark.parametrize("name", ["cifar_fs", "fc100"])
def test_cifar_splits_are_the_published_ones(name, shared_data, tmp_path):
    parts = json.loads((shared_data / "splits" / f"{name}.json").read_text())
    expected = {label: part for part, labels in parts.items() for label in labels}
    images = fp.load_images(name, root=cifar_archive(tmp_path, list(expected))[0])
    assert dict(zip(images.class_names, images.split, strict=True)) == expected
