"""Where the official data sets' files are published, by file name."""

from torchvision.datasets import CIFAR10, CIFAR100, MNIST, SVHN, USPS

from tipi.data.download import Download

_ZENODO = "https://zenodo.org/records"
_IMAGENET_C = f"{_ZENODO}/2235448/files"
# The repackaging that the paper's authors use.
_MNIST_M = "https://github.com/liyxi/mnist-m/releases/download/data"
_VISDA = "http://csr.bu.edu/ftp/visda17/clf"

_FILES = (
    Download(f"{_ZENODO}/2535967/files/CIFAR-10-C.tar", 2.9e9, "56bf5dcef84df0e2308c6dcbcbbd8499"),
    Download(f"{_ZENODO}/3555552/files/CIFAR-100-C.tar", 2.9e9, "11f0ed0f1191edbf9fa23466ae6021d3"),
    Download(f"{_IMAGENET_C}/noise.tar", 22.6e9, "e80562d7f6c3f8834afb1ecf27252745"),
    Download(f"{_IMAGENET_C}/blur.tar", 7.1e9, "2d8e81fdd8e07fef67b9334fa635e45c"),
    Download(f"{_IMAGENET_C}/weather.tar", 12.8e9, "33ffea4db4d93fe4a428c40a6ce0c25d"),
    Download(f"{_IMAGENET_C}/digital.tar", 7.8e9, "89157860d7b10d5797849337ca2e5c03"),
    Download(f"{_IMAGENET_C}/extra.tar", 15.8e9, "d492dfba5fc162d8ec2c3cd8ee672984"),
    Download(f"{_MNIST_M}/mnist_m_train.pt.tar.gz", 100e6, "191ed53db9933bd85cc9700558847391"),
    Download(f"{_MNIST_M}/mnist_m_test.pt.tar.gz", 20e6, "e11cb4d7fff76d7ec588b1134907db59"),
    Download(f"{_VISDA}/train.tar", 8e9, None),
    Download(f"{_VISDA}/validation.tar", 1e9, None),
    Download(CIFAR10.url, 170e6, CIFAR10.tgz_md5),
    Download(CIFAR100.url, 170e6, CIFAR100.tgz_md5),
    *(
        Download(SVHN.split_list[split][0], size, SVHN.split_list[split][2])
        for split, size in (("train", 180e6), ("test", 60e6), ("extra", 1.3e9))
    ),
    *(
        Download(USPS.split_list[split][0], size, USPS.split_list[split][2])
        for split, size in (("train", 7e6), ("test", 2e6))
    ),
    *(
        Download(MNIST.mirrors[0] + name, size, md5)
        for (name, md5), size in zip(MNIST.resources, (10e6, 30e3, 2e6, 5e3), strict=True)
    ),
)
FILES = {file.name: file for file in _FILES}
