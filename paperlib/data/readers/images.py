"""Decoding image files into arrays of one shape."""

from abc import abstractmethod
from collections.abc import Callable, Iterable
from functools import cache, cached_property
from pathlib import Path
from typing import IO

import numpy as np
from PIL import Image, ImageOps

from paperlib.data.readers.base import Reader, SplitData
from paperlib.data.transforms import MAX_PIXELS, ImageTransform
from paperlib.errors import PaperlibError, get_first_line

_HIGH_BIT_DEPTH_MODES = ("I", "F")  # Prefixes of Pillow's modes of more than 8 bits, which L and RGB would clip.
# EPS runs Ghostscript, IPTC may embed EPS, and Pillow only identifies the others.
_EXCLUDED_FORMATS = {"EPS", "IPTC", "BUFR", "GRIB", "HDF5", "MPEG", "WMF"}
ImageFile = tuple[str, Path | IO[bytes]]  # A name for messages, and the file.
ImageFileLoader = Callable[[np.ndarray], Iterable[ImageFile]]  # Takes ascending row indices.


class ImageFileReader(Reader):
    """A reader of encoded images. All splits are decoded with the same channel count."""

    image_transform: ImageTransform
    applies_exif_orientation = False

    @abstractmethod
    def read_labels(self, split: str) -> np.ndarray:
        """Return the stored labels [N] of `split`."""

    @abstractmethod
    def open_image_files(self, split: str) -> ImageFileLoader:
        """Return a function that yields the encoded files of `split` at ascending indices."""

    def open_split(self, split: str) -> SplitData:
        labels = self.read_labels(split)
        load_files = self.open_image_files(split)
        [first_file] = load_files(np.arange(1))
        first_image = self._decode_image(*first_file)

        def read(indices: np.ndarray) -> np.ndarray:
            images = np.empty((len(indices), *first_image.shape), first_image.dtype)
            for index, (name, file) in enumerate(load_files(indices)):
                image = self._decode_image(name, file)
                if image.dtype != first_image.dtype:
                    raise PaperlibError(f"{name} has {image.dtype} pixels, but the first image has {first_image.dtype}")
                if image.shape != first_image.shape:
                    raise PaperlibError(
                        f"{name} is {_format_size(image)}, "
                        f"but the first image is {_format_size(first_image)}: give --size"
                    )
                images[index] = image
            return images.transpose(0, 3, 1, 2)

        return SplitData(labels, read)

    @cached_property
    def _channel_count(self) -> int:
        """1 or 3. Detecting it reads only image headers, up to the first color image."""
        if self.image_transform.channels:
            return self.image_transform.channels
        for split in self.split_names:
            load_files = self.open_image_files(split)
            indices = np.arange(len(self.read_labels(split)))
            if not all(_is_grayscale(name, file) for name, file in load_files(indices)):
                return 3
        return 1

    def _decode_image(self, name: str, file: Path | IO[bytes]) -> np.ndarray:
        """Decode and resize one image to [H, W, C]."""
        channel_count = self._channel_count
        if channel_count not in (1, 3):
            raise PaperlibError(f"the model takes {channel_count} channels, but image files give 1 or 3: use .npz")
        with _open_image(name, file) as stored_image:
            try:
                if self.applies_exif_orientation:
                    ImageOps.exif_transpose(stored_image, in_place=True)
                if stored_image.mode.startswith(_HIGH_BIT_DEPTH_MODES):
                    image = stored_image.convert("F")
                else:
                    image = stored_image.convert("L" if channel_count == 1 else "RGB")
            except (OSError, ValueError, SyntaxError) as error:
                raise PaperlibError(f"{name} is damaged: {get_first_line(error)}") from error
        array = self.image_transform.resize_image(name, image)
        return np.broadcast_to(array, (*array.shape[:2], channel_count))


@cache
def _list_formats() -> list[str]:
    """Return the formats to decode. Pillow tries them in order, so the usual ones are first."""
    Image.init()
    formats = [name for name in Image.ID if name not in _EXCLUDED_FORMATS]
    return sorted(formats, key=lambda name: name not in ("JPEG", "PNG"))


@cache
def list_suffixes() -> set[str]:
    """Return the file suffixes that Pillow decodes. Its JPEG plugin opens MPO files."""
    return {suffix for suffix, name in Image.registered_extensions().items() if name in (*_list_formats(), "MPO")}


def _format_size(image: np.ndarray) -> str:
    return f"{image.shape[1]} × {image.shape[0]}"


def _is_grayscale(name: str, file: Path | IO[bytes]) -> bool:
    with _open_image(name, file) as image:
        return Image.getmodebase(image.mode) == "L"


def _open_image(name: str, file: Path | IO[bytes]) -> Image.Image:
    try:
        image = Image.open(file, formats=_list_formats())
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise PaperlibError(f"{name} is damaged or is not an image: {get_first_line(error)}") from error
    if image.width * image.height > MAX_PIXELS:
        raise PaperlibError(f"{name} has more than the limit of {MAX_PIXELS:,} pixels")
    return image
