"""Resizing, augmentation and normalisation, on the device."""

import dataclasses

import jax
import jax.numpy as jnp


@dataclasses.dataclass(frozen=True)
class Preprocessing:
    """uint8 images [N, H, W, 1 or 3] -> normalised float32 [N, size, size, 3].

    The whole image is resized. With `crop`, training resizes to 256/224 of `size` and cuts out a
    random window. `flip` is "none", "horizontal" or "both".
    """

    size: int
    mean: tuple[float, float, float]
    std: tuple[float, float, float]
    interpolation: str = "bilinear"
    crop: bool = False
    flip: str = "none"

    @property
    def augments(self) -> bool:
        return self.crop or self.flip != "none"

    @property
    def training_side(self) -> int:
        return round(self.size * 256 / 224) if self.crop else self.size

    def plain(self, images: jax.Array) -> jax.Array:
        return self._normalised(images, self.size)

    def augmented(self, images: jax.Array, keys: jax.Array) -> jax.Array:
        """Each image has a random key of its own, so that batching cannot change its draw."""
        if not self.augments:
            return self.plain(images)
        return jax.vmap(self._augment)(self._normalised(images, self.training_side), keys)

    def _normalised(self, images: jax.Array, side: int) -> jax.Array:
        shape = (len(images), side, side, images.shape[-1])
        x = jax.image.resize(images.astype(jnp.float32) / 255, shape, self.interpolation)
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
