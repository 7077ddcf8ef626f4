"""Each reader, on a miniature copy in the published layout that comes from a loopback server."""

import bz2
import gzip
import hashlib
import io
import pickle
import struct
from dataclasses import replace

import numpy as np
import pytest
import scipy.io
import torch
from PIL import Image
from sklearn.datasets import load_digits
from torchvision.datasets import CIFAR10, CIFAR100, SVHN

from tipi.common.errors import TipiError
from tipi.common.files import cache_folder
from tipi.data.datasets import CORRUPTED, open_dataset
from tipi.data.official import OFFICIAL
from tipi.data.published import FILES


@pytest.fixture
def publish(host, monkeypatch):
    def put(name, body):
        file = host.offer(name, body)
        monkeypatch.setitem(FILES, name, file if FILES[name].md5 else replace(file, md5=None))

    return put


def noise(*shape):
    return np.random.default_rng(shape).integers(0, 256, shape, dtype=np.uint8)


def saved(write):
    buffer = io.BytesIO()
    write(buffer)
    return buffer.getvalue()


def npy(array):
    return saved(lambda file: np.save(file, array))


def jpeg(level, side=8):
    return saved(lambda file: Image.new("L", (side, side), level).save(file, "JPEG"))


def md5(body):
    return hashlib.md5(body).hexdigest()


def rgb(grey):
    return np.stack([grey] * 3, axis=-1)


def check(dataset, images, labels):
    assert dataset.labels.dtype == np.int64
    assert dataset.labels.tolist() == list(labels)
    read = np.stack([dataset.images[index] for index in range(len(dataset.images))])
    np.testing.assert_array_equal(read, images, strict=True)


@pytest.mark.parametrize(
    ("name", "folder"), [("cifar10-c", "CIFAR-10-C"), ("cifar100-c", "CIFAR-100-C")]
)
def test_cifar_c_gives_one_severity(publish, tar, tmp_path, name, folder):
    images, labels = noise(10, 32, 32, 3), np.array([7, 2] * 5, dtype=np.uint8)
    arrays = {"fog": images, "spatter": ~images, "labels": labels}
    publish(f"{folder}.tar", tar({f"{folder}/{k}.npy": npy(v) for k, v in arrays.items()}))
    worst = open_dataset(name, root=tmp_path, corruption="fog", download=True)
    check(worst, images[8:], [7, 2])
    mild = open_dataset(name, root=tmp_path, corruption="spatter", severity=2)
    check(mild, ~images[2:4], [7, 2])
    assert mild.fingerprint != worst.fingerprint


@pytest.mark.parametrize(
    "body", [npy(noise(5, 32, 32, 3))[:999], npy(noise(10, 32, 32, 3)), b"<html></html>", b""]
)
def test_damaged_cifar_c_is_named(tmp_path, body):
    (tmp_path / "CIFAR-10-C").mkdir()
    (tmp_path / "CIFAR-10-C/fog.npy").write_bytes(body)
    np.save(tmp_path / "CIFAR-10-C/labels.npy", np.zeros(5))
    with pytest.raises(TipiError, match=r"cifar10-c in .* are damaged"):
        open_dataset("cifar10-c", root=tmp_path, corruption="fog")


@pytest.mark.parametrize(
    ("archive", "corruption"),
    [
        ("noise.tar", "impulse_noise"),
        ("blur.tar", "defocus_blur"),
        ("blur.tar", "zoom_blur"),
        ("weather.tar", "snow"),
        ("weather.tar", "brightness"),
        ("digital.tar", "contrast"),
        ("extra.tar", "gaussian_blur"),
    ],
)
def test_imagenet_c_fetches_one_family(publish, host, tar, tmp_path, archive, corruption):
    members = {
        f"{corruption}/3/n02000000/ILSVRC2012_val_00000001.JPEG": jpeg(200, 224),
        f"{corruption}/3/n01440764/ILSVRC2012_val_00000002.jpeg": jpeg(100, 224),
        f"{corruption}/5/n01440764/ILSVRC2012_val_00000002.JPEG": jpeg(0, 224),
    }
    publish(archive, tar(members))
    data = open_dataset(
        "imagenet-c", root=tmp_path, corruption=corruption, severity=3, download=True
    )
    check(data, np.uint8([100, 200])[:, None, None, None] * np.ones((224, 224, 3), "u1"), [0, 1])
    assert data.classes == ("n01440764", "n02000000")
    assert host.requests == [(archive, None)]


@pytest.mark.parametrize(
    ("name", "reader", "key"),
    [("cifar10", CIFAR10, "labels"), ("cifar100", CIFAR100, "fine_labels")],
)
def test_clean_cifar(publish, tar, tmp_path, monkeypatch, name, reader, key):
    images = noise(6, 32, 32, 3)
    files = {reader.meta["filename"]: pickle.dumps({reader.meta["key"]: ["ant", "bee"]})}
    for row, (file, _) in enumerate(reader.test_list + reader.train_list):
        planes = images[row].transpose(2, 0, 1).reshape(1, -1)
        files[file] = pickle.dumps({"data": planes, key: [row % 2]})
    for part in ("train_list", "test_list"):
        monkeypatch.setattr(reader, part, [[f, md5(files[f])] for f, _ in getattr(reader, part)])
    monkeypatch.setitem(reader.meta, "md5", md5(files[reader.meta["filename"]]))
    publish(reader.filename, tar({f"{reader.base_folder}/{f}": files[f] for f in files}, "w:gz"))

    test = open_dataset(name, root=tmp_path, download=True)
    check(test, images[:1], [0])
    assert test.classes == ("ant", "bee")
    rows = np.arange(len(reader.train_list)) + 1
    check(open_dataset(name, root=tmp_path, split="train"), images[rows], rows % 2)

    altered = pickle.dumps({"data": planes, key: [9]})
    (tmp_path / reader.base_folder / reader.test_list[0][0]).write_bytes(altered)
    with pytest.raises(TipiError, match="damaged"):
        open_dataset(name, root=tmp_path)


@pytest.mark.parametrize("split", [None, "train", "extra"])
def test_svhn_calls_ten_zero(publish, tmp_path, monkeypatch, split):
    images, name = noise(2, 32, 32, 3), f"{split or 'test'}_32x32.mat"
    arrays = {"X": np.moveaxis(images, 0, -1), "y": np.uint8([[10], [3]])}
    body = saved(lambda file: scipy.io.savemat(file, arrays))
    monkeypatch.setitem(SVHN.split_list, split or "test", ["", name, md5(body)])
    publish(name, body)
    check(open_dataset("svhn", root=tmp_path, split=split, download=True), images, [0, 3])


def test_mnist(publish, tmp_path):
    train, test = noise(3, 28, 28), noise(2, 28, 28)
    for part, images, labels in (("train", train, [5, 0, 4]), ("t10k", test, [7, 2])):
        header = struct.pack(">4i", 2051, *images.shape)
        publish(f"{part}-images-idx3-ubyte.gz", gzip.compress(header + images.tobytes()))
        header = struct.pack(">2i", 2049, len(labels))
        publish(f"{part}-labels-idx1-ubyte.gz", gzip.compress(header + bytes(labels)))
    check(open_dataset("mnist", root=tmp_path, download=True), rgb(test), [7, 2])
    check(open_dataset("mnist", root=tmp_path, split="train"), rgb(train), [5, 0, 4])
    (tmp_path / "MNIST/raw/t10k-images-idx3-ubyte").write_bytes(b"<html></html>")
    with pytest.raises(TipiError, match="damaged"):
        open_dataset("mnist", root=tmp_path)


def test_mnist_m_loads_tensors_only(publish, tar, tmp_path):
    images = noise(2, 28, 28, 3)
    body = saved(lambda file: torch.save((torch.from_numpy(images), torch.tensor([7, 2])), file))
    publish("mnist_m_test.pt.tar.gz", tar({"mnist_m_test.pt": body}, "w:gz"))
    check(open_dataset("mnist-m", root=tmp_path, download=True), images, [7, 2])

    class Code:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    torch.save(Code(), tmp_path / "MNISTM/processed/mnist_m_train.pt")
    with pytest.raises(TipiError, match="damaged"):
        open_dataset("mnist-m", root=tmp_path, split="train")
    assert not (tmp_path / "ran").exists()


def test_usps_joins_both_splits_by_default(publish, tmp_path):
    def line(label, value):
        pairs = (f"{index}:{value if index == 2 else -1}" for index in range(1, 257))
        return f"{label} {' '.join(pairs)} \n".encode()

    publish("usps.bz2", bz2.compress(line(1, 1) + line(10, 0)))
    publish("usps.t.bz2", bz2.compress(line(4, 0.5)))
    images = np.zeros((3, 16, 16), np.uint8)
    images[:, 0, 1] = 255, 127, 191
    check(open_dataset("usps", root=tmp_path, download=True), rgb(images), [0, 9, 3])
    check(open_dataset("usps", root=tmp_path, split="test"), rgb(images[2:]), [3])


def test_visda_is_checked_against_its_own_list(publish, tar, tmp_path):
    members = {
        "validation/truck/truck_1.jpg": jpeg(200),
        "validation/aeroplane/aeroplane_2.jpg": jpeg(100),
        "validation/image_list.txt": b"aeroplane/aeroplane_2.jpg 0\ntruck/truck_1.jpg 1\n",
    }
    publish("validation.tar", tar(members))
    data = open_dataset("visda17", root=tmp_path, download=True)
    assert [data.classes[label] for label in data.labels] == ["aeroplane", "truck"]
    assert [data.images[index].max() for index in (0, 1)] == [100, 200]
    (tmp_path / "validation/truck/truck_1.jpg").unlink()
    with pytest.raises(TipiError, match="1 of the 2 images"):
        open_dataset("visda17", root=tmp_path)


def test_the_digits_splits_are_fixed_and_disjoint():
    train, test = open_dataset("digits", split="train"), open_dataset("digits")
    assert (train.images.shape, test.images.shape) == ((900, 8, 8, 3), (897, 8, 8, 3))
    assert (test.images.dtype, test.images.max()) == (np.uint8, 255)
    assert test.fingerprint == open_dataset("digits", split="test").fingerprint
    ours = {
        (np.rint(image[..., 0] / 255 * 16).tobytes(), label)
        for part in (train, test)
        for image, label in zip(part.images, part.labels, strict=True)
    }
    images, labels = load_digits(return_X_y=True)
    assert ours == {(image.tobytes(), label) for image, label in zip(images, labels, strict=True)}
    assert len(ours) == len(train) + len(test)


@pytest.mark.parametrize(
    ("name", "split"),
    [(name, split) for name in OFFICIAL if name != "digits" for split in OFFICIAL[name].splits],
)
def test_missing_data_names_the_place_the_size_and_the_remedy(host, name, split):
    with pytest.raises(TipiError, match=r"about [\d.]+ [kMG]B.*download=True") as caught:
        open_dataset(name, split=split, corruption="fog" if name in CORRUPTED else None)
    assert str(cache_folder() / "datasets" / name) in str(caught.value)
    assert not host.requests


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("cifar10-c", {}, "choose one of gaussian_noise"),
        ("imagenet-c", {"corruption": "../fog"}, "choose one of gaussian_noise"),
        ("cifar10-c", {"corruption": "fog", "severity": 0}, "from 1 to 5"),
        ("imagenet-c", {"corruption": "fog", "severity": 6}, "from 1 to 5"),
        ("cifar10", {"corruption": "fog"}, "no corrupted copies"),
        ("visda17", {"split": "test"}, "choose validation or train"),
        ("cifar-10", {}, "one of cifar10, "),
    ],
)
def test_mistakes_are_refused_before_any_download(host, name, options, message):
    with pytest.raises(TipiError, match=message):
        open_dataset(name, download=True, **options)
    assert not host.requests
