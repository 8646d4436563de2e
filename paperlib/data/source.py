"""The identity of a data set, and the metadata of the built-in ones."""

from dataclasses import dataclass


@dataclass(frozen=True)
class DatasetInfo:
    """The metadata of a built-in data set. `shape` is [C, H, W], and torchvision unpacks it to `directory`."""

    title: str
    shape: tuple[int, ...]
    class_count: int
    train_size: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    directory: str = ""
    archive_md5_prefix: str = ""  # Of the official archive, or of MNIST's training images.


BUILTIN_DATASETS = {
    "digits": DatasetInfo(
        title="scikit-learn's digits",
        shape=(1, 8, 8),
        class_count=10,
        train_size=1297,
        mean=(0.3,),
        std=(0.5,),
    ),
    "cifar10": DatasetInfo(
        title="CIFAR-10",
        shape=(3, 32, 32),
        class_count=10,
        train_size=50_000,
        mean=(0.4914, 0.4822, 0.4465),
        std=(0.2470, 0.2435, 0.2616),
        directory="cifar-10-batches-py",
        archive_md5_prefix="c58f30108f718f92",
    ),
    "cifar100": DatasetInfo(
        title="CIFAR-100",
        shape=(3, 32, 32),
        class_count=100,
        train_size=50_000,
        mean=(0.5071, 0.4865, 0.4409),
        std=(0.2673, 0.2564, 0.2762),
        directory="cifar-100-python",
        archive_md5_prefix="eb9058c3a382ffc7",
    ),
    "mnist": DatasetInfo(
        title="MNIST",
        shape=(1, 28, 28),
        class_count=10,
        train_size=60_000,
        mean=(0.1307,),
        std=(0.3081,),
        directory="MNIST",
        archive_md5_prefix="f68b3c2dcbeaaa9f",
    ),
}
CIFAR10_CLASS_NAMES = ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"]
CIFAR10_FIRST_TEST_LABELS = [3, 8, 8, 0, 6, 6, 1, 6, 3, 1, 0, 9, 5, 7, 9, 8, 5, 7, 8, 6]
_TITLES = {name: info.title for name, info in BUILTIN_DATASETS.items()} | {
    "cifar10-jpeg": "CIFAR-10 (a JPEG-recompressed copy)",
    "cifar10-npz": "CIFAR-10 (from an .npz file)",
}


@dataclass(frozen=True)
class DataSource:
    """One copy of a data set. Copies with different files or different preprocessing are different sources."""

    name: str
    fingerprint: str

    def __str__(self) -> str:
        return _TITLES.get(self.name, self.name)

    def to_dict(self) -> dict[str, str]:
        return {"name": self.name, "fingerprint": self.fingerprint}

    @classmethod
    def from_dict(cls, description: dict[str, str]) -> "DataSource":
        return cls(description["name"], description["fingerprint"])

    @property
    def builtin_name(self) -> str | None:
        """The key in BUILTIN_DATASETS of the data set that this is a copy of, or None."""
        return self.name.partition("-")[0] if self.name in _TITLES else None

    def is_same_dataset(self, other: "DataSource") -> bool:
        """Return whether both sources are copies of one data set, judged by name."""
        return (self.builtin_name or self.name) == (other.builtin_name or other.name)
