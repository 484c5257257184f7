"""A model is a backbone that gives a feature vector, and a head with a row for each class."""

import math
from collections.abc import Callable
from functools import wraps
from itertools import pairwise
from typing import TypeVar
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from sunfed.config.task import MLP
from sunfed.data import custom_task
from sunfed.data.dataset import Architecture
from sunfed.errors import PeerError
from sunfed.learning.numpy_backend.mlp import widths_of
from sunfed.tensors import head
from sunfed.tensors.codec import CLASSES, Tensors

T = TypeVar("T")


class Head(nn.Linear):
    """The optional tensors of a head are buffers: the coordinator fits them, and no gradient step here does."""

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        tensors = dict(self.named_buffers("head")) | {head.WEIGHT: self.weight, head.BIAS: self.bias}
        # A closed-form head sums large terms that cancel, which half precision would garble.
        with torch.autocast(features.device.type, enabled=False):
            return head.logits(tensors, features.float())

    def make_room(self, model: Tensors) -> None:
        """Hold just the optional tensors that `model` has."""
        classes, features = self.weight.shape
        shapes: dict[str, tuple[int, ...]] = {}
        if head.MEAN in model:
            shapes |= {head.MEAN: (features,), head.SCALE: (features,)}
        if head.HIDDEN_BIAS in model:
            width = model[head.HIDDEN_BIAS].size
            shapes |= {head.HIDDEN_WEIGHT: (width, features), head.HIDDEN_BIAS: (width,)}
            shapes |= {head.OUT_WEIGHT: (classes, width)}
        for name, _ in list(self.named_buffers()):
            delattr(self, name)
        for name, shape in shapes.items():
            self.register_buffer(name.removeprefix(head.PREFIX), self.weight.new_zeros(shape))


class Network(nn.Module):
    def __init__(self, backbone: nn.Module, sample_shape: tuple[int, ...], classes: int) -> None:
        super().__init__()
        self.backbone = backbone
        self.sample_shape = sample_shape
        with torch.no_grad():
            features = backbone.eval()(torch.zeros(1, *sample_shape)).shape[1]
        self.head = Head(features, classes)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return self.head(self.backbone(inputs))

    def example(self) -> torch.Tensor:
        """One fixed sample, for tracing and probing."""
        sample = torch.randn(1, *self.sample_shape, generator=torch.Generator().manual_seed(0))
        return sample.to(self.head.weight.device)

    def arrays(self) -> Tensors:
        return {name: as_numpy(tensor) for name, tensor in self.state_dict().items()}

    def load(self, model: Tensors) -> None:
        self.head.make_room(model)
        state = self.state_dict()
        if odd := (state.keys() ^ model.keys()) - {CLASSES}:
            raise PeerError(f"the model and its architecture disagree on whether there is a tensor {min(odd)!r}")
        for name, tensor in state.items():
            if tensor.shape != model[name].shape:
                raise PeerError(f"{name!r} has the shape {model[name].shape}, not {tuple(tensor.shape)}")
            tensor.copy_(torch.from_numpy(model[name]))


def once_per_network(probe: Callable[[Network], T]) -> Callable[[Network], T]:
    """For what a forward pass shows of a network's structure. A round is so short that repeating it would count."""
    found: WeakKeyDictionary[Network, T] = WeakKeyDictionary()

    @wraps(probe)
    def remembered(network: Network) -> T:
        if network not in found:
            found[network] = probe(network)
        return found[network]

    return remembered


def as_numpy(tensor: torch.Tensor) -> np.ndarray:
    return np.array(tensor.detach().cpu().numpy(), order="C")


def build(spec: Architecture, classes: int) -> Network:
    """Return the network with random weights. Nothing is downloaded."""
    if spec.architecture == MLP:
        widths = widths_of(spec.arguments)
        layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())]
        return Network(nn.Sequential(*layers), widths[:1], classes)
    if spec.architecture == custom_task.OWN:
        return build_own(spec, classes, pretrained=False)

    from sunfed.learning.torch_backend.backbones import make

    side_px = spec.image_px or 0
    return Network(make(spec), (3, side_px, side_px), classes)


def build_own(spec: Architecture, classes: int, pretrained: bool) -> Network:
    task, arguments = custom_task.opened(spec)
    with custom_task.blamed(arguments.task, f"model() on inputs of the shape {arguments.shape}"):
        module = task.model()
        if pretrained and task.pretrained:
            task.pretrained(module)
        backbone = _without_classifier(module.float().eval(), arguments.shape)
        return Network(backbone, arguments.shape, classes)


@torch.no_grad()
def _without_classifier(module: nn.Module, sample_shape: tuple[int, ...]) -> nn.Module:
    names = {layer: name for name, layer in module.named_modules() if isinstance(layer, nn.Linear)}
    calls: list[tuple[nn.Linear, torch.Tensor, torch.Tensor]] = []
    hooks = [layer.register_forward_hook(lambda it, _, made: calls.append((it, made, made.clone()))) for layer in names]
    output = module(torch.randn(2, *sample_shape, generator=torch.Generator().manual_seed(0)))
    for hook in hooks:
        hook.remove()
    if not isinstance(output, torch.Tensor) or output.ndim != 2 or len(output) != 2:
        raise TypeError(f"it must return one vector for each sample, not {getattr(output, 'shape', type(output))}")
    for layer, made, unchanged in calls:
        if made is output and torch.equal(output, unchanged):  # an activation may have worked in place
            parent, _, child = names[layer].rpartition(".")
            if not child:
                return nn.Identity()
            setattr(module.get_submodule(parent), child, nn.Identity())
    return module


def count_macs(network: Network) -> int:
    """Return one sample's multiply-adds in products of matrices and kernels, whether layers or functions make them."""
    by_vector = {torch.ops.aten.mv: lambda matrix, *_, **__: 2 * math.prod(matrix)}
    counter = FlopCounterMode(display=False, custom_mapping=by_vector)
    # The counter cannot see into the fused kernels for attention and recurrent layers.
    fused, torch.backends.mkldnn.enabled = torch.backends.mkldnn.enabled, False  # type: ignore[assignment]
    try:
        with torch.enable_grad(), sdpa_kernel(SDPBackend.MATH), counter:
            network.eval()(network.example().requires_grad_().clone())  # frozen attention would be fused too
    finally:
        torch.backends.mkldnn.enabled = fused
    return counter.get_total_flops() // 2
