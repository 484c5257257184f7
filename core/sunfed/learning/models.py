"""A model is a backbone that gives a feature vector, and a linear head with a row for each class."""

from itertools import pairwise
from typing import Annotated

import numpy as np
import torch
from pydantic import Field, ValidationError
from torch import nn

from sunfed.errors import PeerError
from sunfed.learning.data import Design
from sunfed.learning.tasks import MLP
from sunfed.records import Record
from sunfed.tensors import CLASSES, Tensors


class MlpArguments(Record):
    widths: Annotated[tuple[Annotated[int, Field(ge=1, le=4096)], ...], Field(min_length=2, max_length=8)]


class Network(nn.Module):
    def __init__(self, backbone: nn.Module, sample_shape: tuple[int, ...], classes: int) -> None:
        super().__init__()
        self.backbone = backbone
        self.sample_shape = sample_shape
        with torch.no_grad():
            features = backbone.eval()(torch.zeros(1, *sample_shape)).shape[1]
        self.head = nn.Linear(features, classes)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return self.head(self.backbone(inputs))

    def example(self) -> torch.Tensor:
        """One fixed sample, for tracing and probing."""
        sample = torch.randn(1, *self.sample_shape, generator=torch.Generator().manual_seed(0))
        return sample.to(self.head.weight.device)

    def arrays(self) -> Tensors:
        return {name: np.array(tensor.cpu().numpy(), order="C") for name, tensor in self.state_dict().items()}

    def load(self, model: Tensors) -> None:
        state = self.state_dict()
        if odd := (state.keys() ^ model.keys()) - {CLASSES}:
            raise PeerError(f"the model and its architecture disagree on whether there is a tensor {min(odd)!r}")
        for name, tensor in state.items():
            if tensor.shape != model[name].shape:
                raise PeerError(f"{name!r} has the shape {model[name].shape}, not {tuple(tensor.shape)}")
            tensor.copy_(torch.from_numpy(model[name]))


def in_registry(name: str) -> bool:
    """Only these names reach timm, which would take others for a path or a hub address."""
    import timm

    return name in timm.list_models() or name in timm.list_models(include_tags=True)


def build(design: Design, classes: int, pretrained: bool = False) -> Network:
    if design.architecture == MLP:
        try:
            widths = MlpArguments.model_validate_json(design.arguments).widths
        except ValidationError as error:
            raise PeerError(f"{design.arguments!r} does not describe an MLP") from error
        layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())]
        return Network(nn.Sequential(*layers), widths[:1], classes)

    import timm

    # timm's constructors take paths as arguments, so none is passed on from a card.
    if not in_registry(design.architecture) or design.image_px is None or design.arguments != "{}":
        raise PeerError(f"{design} is not a model in the registry of timm {timm.__version__}")
    fixed_size = getattr(timm.get_pretrained_cfg(design.architecture), "fixed_input_size", False)
    # timm drops arguments that are None.
    img_size = design.image_px if fixed_size else None
    backbone = timm.create_model(design.architecture, pretrained=pretrained, num_classes=0, img_size=img_size)
    return Network(backbone, (3, design.image_px, design.image_px), classes)


def count_macs(network: Network) -> int:
    """Multiply-adds of one sample in convolutions and linear layers."""
    counts = []

    def count(layer: nn.Conv2d | nn.Linear, _: object, output: torch.Tensor) -> None:
        counts.append(output.numel() * layer.weight[0].numel())

    layers = [layer for layer in network.modules() if isinstance(layer, nn.Conv2d | nn.Linear)]
    hooks = [layer.register_forward_hook(count) for layer in layers]
    with torch.no_grad():
        network.eval()(network.example())
    for hook in hooks:
        hook.remove()
    return sum(counts)
