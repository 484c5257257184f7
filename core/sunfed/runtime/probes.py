"""Seeded pictures that stand in for data, so that every machine calibrates and checks an engine alike."""

import numpy as np
from PIL import Image, ImageDraw

SIDES_PX = (32, 224, 64, 128)  # small ones are blurred by upscaling, as small photographs are
SHAPES = 60


def probe_images(count: int, seed: int) -> list[np.ndarray]:
    """Draw overlapping shapes with power-law sizes, whose statistics are near those of photographs.

    This is the dead-leaves model, with shading and grain added.
    """
    random = np.random.RandomState(seed)  # NumPy keeps this generator's stream the same in every version
    return [_picture(SIDES_PX[index % len(SIDES_PX)], random) for index in range(count)]


def _picture(side_px: int, random: np.random.RandomState) -> np.ndarray:
    saturation = random.uniform(10, 70)

    def colour() -> tuple[int, ...]:
        return tuple((random.uniform(0, 255) + saturation * random.randn(3)).clip(0, 255).astype(int).tolist())

    image = Image.new("RGB", (2 * side_px, 2 * side_px), colour())
    draw = ImageDraw.Draw(image)
    for rank in range(1, random.randint(3, SHAPES)):
        centre, radius = random.uniform(0, 2 * side_px, 2), side_px * rank**-0.6
        corners = centre + radius * random.uniform(-1, 1, (random.randint(3, 7), 2))
        if random.rand() < 0.5:
            draw.ellipse([*corners.min(axis=0), *corners.max(axis=0)], colour())
        else:
            draw.polygon(corners.ravel().tolist(), colour())
    pixels = np.asarray(image.reduce(2), np.float32)
    for cells in (4, 16, side_px):
        shade = Image.fromarray(random.uniform(0, 90 / cells**0.5) * random.randn(cells, cells).astype(np.float32))
        pixels += np.asarray(shade.resize((side_px, side_px), Image.Resampling.BICUBIC))[..., None]
    return pixels.clip(0, 255).astype(np.uint8)
