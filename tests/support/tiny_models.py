"""Tiny timm models in local folders, and image folders that they can learn, so that tests download nothing."""

import json
from pathlib import Path

import numpy as np
from PIL import Image

IMAGE_PX = 32
MODELS = {
    "resnet": ("resnet18", {"channels": [16, 16, 32, 32]}),
    "vit": ("vit_tiny_patch16_224", {"patch_size": 8, "embed_dim": 32, "depth": 4, "num_heads": 2}),
}
COLOURS = {"red": (180, 80, 80), "green": (80, 180, 80), "blue": (80, 80, 180), "yellow": (170, 170, 70)}


def write_model(folder, kind="resnet"):
    """Write seeded random weights in timm's layout. Use the result as task.model, with task.image_px = IMAGE_PX."""
    import timm
    import torch
    from safetensors.torch import save_file

    architecture, arguments = MODELS[kind]
    torch.manual_seed(0)
    if kind == "vit":
        model = timm.create_model(architecture, img_size=IMAGE_PX, **arguments)
    else:
        model = timm.create_model(architecture, zero_init_last=False, **arguments)
        with torch.no_grad():  # gives BatchNorm statistics that fit the weights, as pretraining would
            for _ in range(20):
                model(torch.randn(8, 3, 1, 1) + 0.5 * torch.randn(8, 3, IMAGE_PX, IMAGE_PX))
    preprocessing = {"input_size": [3, IMAGE_PX, IMAGE_PX], "mean": [0.5] * 3, "std": [0.25] * 3}
    config = {"architecture": architecture, "model_args": arguments, "pretrained_cfg": preprocessing}
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(model.state_dict(), folder / "model.safetensors")
    return folder


def write_images(folder, train=24, test=8, classes=tuple(COLOURS), side_px=16, seed=0):
    """Write train/<class>/ and test/<class>/ with that many noisy images of each colour. Use it as task.data."""
    random = np.random.default_rng(seed)
    for split, count in (("train", train), ("test", test)):
        for name in classes if count else ():
            (place := Path(folder) / split / name).mkdir(parents=True, exist_ok=True)
            for index in range(count):
                pixels = COLOURS[name] + random.normal(0, 12, 3) + random.normal(0, 30, (side_px, side_px, 3))
                Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(place / f"{seed}-{index:04}.png")
    return Path(folder)
