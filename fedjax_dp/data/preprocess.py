"""Resizing, augmentation and normalisation, on the device."""

import dataclasses

import jax
import jax.numpy as jnp

from fedjax_dp.data.images import Fit, central

_WINDOW = 224 / 256


@dataclasses.dataclass(frozen=True)
class Preprocessing:
    """uint8 images [N, H, W, 1 or 3] -> normalised float32 [N, size, size, 3].

    The whole image is resized or, with `center_crop`, the central `crop_share` of its central
    square. With `crop`, training takes a window of 224/256 at a random place. `flip` is "none",
    "horizontal" or "both".
    """

    size: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    interpolation: str = "bilinear"
    center_crop: bool = False
    crop: bool = False
    flip: str = "none"
    crop_share: float = _WINDOW

    @property
    def augments(self) -> bool:
        return self.crop or self.flip != "none"

    def fit(self, training: bool = False) -> Fit:
        """The resizing that comes before any window is cut."""
        share = self.crop_share if self.center_crop else 1
        if training and self.crop:
            share = _WINDOW
        return Fit(round(self.size / share), self.interpolation, square=self.center_crop)

    def plain(self, images: jax.Array) -> jax.Array:
        return central(self._normalised(images, self.fit()), self.size)

    def augmented(self, images: jax.Array, keys: jax.Array) -> jax.Array:
        """Each image has a random key of its own, so that batching cannot change its draw."""
        x = self._normalised(images, self.fit(training=True)) if self.crop else self.plain(images)
        return jax.vmap(self._augment)(x, keys) if self.augments else x

    def _normalised(self, images: jax.Array, fit: Fit) -> jax.Array:
        if fit.square:
            images = central(images, min(images.shape[1:3]))
        shape = (len(images), fit.side, fit.side, images.shape[-1])
        x = jax.image.resize(images.astype(jnp.float32) / 255, shape, fit.interpolation)
        x = jnp.clip(x, 0, 1)  # Bicubic overshoots.
        return (x - jnp.array(self.mean)) / jnp.array(self.std)  # Grey broadcasts to 3 channels.

    def _augment(self, image: jax.Array, key: jax.Array) -> jax.Array:
        draws = jax.random.uniform(key, (4,))
        top, left = (draws[:2] * (len(image) - self.size + 1)).astype(jnp.int32)
        image = jax.lax.dynamic_slice(image, (top, left, jnp.int32(0)), (self.size, self.size, 3))
        if self.flip != "none":
            image = jnp.where(draws[2] < 0.5, image[:, ::-1], image)
        if self.flip == "both":
            image = jnp.where(draws[3] < 0.5, image[::-1], image)
        return image
