"""Resizing and cropping images."""

from dataclasses import dataclass

import numpy as np
from PIL import Image

from paperlib.errors import PaperlibError
from paperlib.utils.validation import check_int

MAX_PIXELS = 2**26


@dataclass(frozen=True)
class ImageTransform:
    """A resize followed by a center crop.

    Attributes:
        size: The side of the output. None disables resizing and cropping.
        crop: The crop ratio: the shorter side is resized to `size` / `crop`.
        resample: The name of the interpolation mode.
        channels: 1 or 3. None means 1 if every image of the data set is grayscale, and otherwise 3.
    """

    size: int | None = None
    crop: float = 1.0
    resample: str = "bilinear"
    channels: int | None = None

    def __post_init__(self) -> None:
        if self.size is not None:
            check_int("size", self.size, maximum=4096)

    def to_dict(self) -> dict[str, object]:
        """Return the stored form. Its keys are part of data fingerprints and must not change."""
        return {"size": self.size, "crop": self.crop, "resample": self.resample, "channels": self.channels}

    @property
    def output_size(self) -> tuple[int, int] | None:
        """The height and width after resizing."""
        return (self.size, self.size) if self.size else None

    def resize_image(self, name: str, image: Image.Image) -> np.ndarray:
        """Resize and crop an image of mode L, RGB or F to an array [H, W, C]. Errors call it `name`."""
        if self.size is None:
            return np.atleast_3d(np.asarray(image))
        resized_pixel_count = (self.size / self.crop) ** 2 * max(image.size) / min(image.size)
        if resized_pixel_count > MAX_PIXELS:
            raise PaperlibError(
                f"resizing {name} ({image.width} × {image.height}) exceeds the limit of {MAX_PIXELS:,} pixels"
            )
        array = np.atleast_3d(np.asarray(self._resize_and_crop(image)))
        # Bicubic interpolation overshoots, and Pillow clips only 8-bit modes.
        return array.clip(*image.getextrema()) if image.mode == "F" else array

    def resize_arrays(self, images: np.ndarray) -> np.ndarray:
        """Resize and crop uint8 or float32 `images` [N, C, H, W] as their image files would be."""
        resized_images = []
        for image in images:
            # Pillow has an 8-bit RGB mode. Other images are resized one channel at a time.
            planes = [image.transpose(1, 2, 0)] if image.dtype == np.uint8 and len(image) == 3 else image
            resized_images.append(
                np.dstack([self.resize_image("an image", Image.fromarray(plane)) for plane in planes])
            )
        return np.stack(resized_images).transpose(0, 3, 1, 2)

    def _resize_and_crop(self, image: Image.Image) -> Image.Image:
        """Return the pixels of torchvision's Resize and CenterCrop. Importing torchvision takes over a second."""
        assert self.size is not None
        shorter_side = int(self.size / self.crop)
        width, height = (int(shorter_side * side / min(image.size)) for side in image.size)
        resized = image.resize((width, height), Image.Resampling[self.resample.upper()])
        left = round((width - self.size) / 2)
        top = round((height - self.size) / 2)
        return resized.crop((left, top, left + self.size, top + self.size))


@dataclass(frozen=True)
class TimmImageTransform(ImageTransform):
    """timm's evaluation transform without its normalization. `size` is the height, and `mean` fills borders."""

    width: int = 224
    crop_mode: str = "center"
    mean: tuple[float, ...] = (0.5,)

    def to_dict(self) -> dict[str, object]:
        return super().to_dict() | {"width": self.width, "mean": self.mean, "crop_mode": self.crop_mode}

    @property
    def output_size(self) -> tuple[int, int] | None:
        return (self.size, self.width) if self.size else None

    def _resize_and_crop(self, image: Image.Image) -> Image.Image:
        from timm.data import create_transform
        from torchvision.transforms.functional import to_pil_image

        if self.crop_mode == "border" and len(self.mean) != len(image.getbands()):
            raise PaperlibError(f"timm's crop_mode='border' needs 8-bit images of {len(self.mean)} channels")
        transform = create_transform(
            self.output_size,  # type: ignore[arg-type]
            mean=self.mean,
            normalize=False,
            interpolation=self.resample,
            crop_pct=self.crop,
            crop_mode=self.crop_mode,
        )
        return to_pil_image(transform(image), image.mode)
