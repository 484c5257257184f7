"""The first model of a fleet, and the card that describes it."""

import logging
from collections.abc import Sequence

import torch

from sunfed.errors import InputError
from sunfed.jobs import Card, Size
from sunfed.learning.data import Design
from sunfed.learning.models import Network, build, count_macs, in_registry
from sunfed.learning.tasks import DEFAULT_MODEL
from sunfed.methods import Recipe
from sunfed.records import seed_for
from sunfed.tensors import CLASSES, HEAD_BIAS, HEAD_WEIGHT, Tensors, pack_names

log = logging.getLogger(__name__)


def create(task: str, design: Design, classes: Sequence[str], recipe: Recipe, seed: int) -> tuple[Card, Tensors]:
    torch.manual_seed(seed_for("create", seed))
    rows = max(len(classes), 1)  # a network without outputs cannot be traced
    if design.image_px is None:
        network, scaling = _he_normal(design, rows), {}
    else:
        network, scaling = _pretrained(design, rows)
    card = Card(
        task=task, **design._asdict(), **scaling, features=network.head.in_features, sizes=_sizes(network, recipe)
    )
    model = network.arrays()
    head = {name: model[name][: len(classes)] for name in (HEAD_WEIGHT, HEAD_BIAS)}
    return card, model | head | {CLASSES: pack_names(classes)}


def _he_normal(design: Design, rows: int) -> Network:
    network = build(design, rows)
    for layer in network.modules():
        if isinstance(layer, torch.nn.Linear):
            torch.nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
            torch.nn.init.zeros_(layer.bias)
    return network


def _pretrained(design: Design, rows: int) -> tuple[Network, dict[str, tuple[float, ...]]]:
    import timm

    name = design.architecture
    if not in_registry(name):
        raise InputError(f"task.model = {name!r} is not in timm's registry. Give a name such as {DEFAULT_MODEL}")
    try:
        network = build(design, rows, pretrained=True)
    except Exception as error:  # timm, its hub client and that client's transport each have their own errors
        raise InputError(
            f"task.model = {name!r} could not be loaded at task.image_px = {design.image_px} ({error}). "
            "Choose a model that has pretrained weights and takes this size, and be online for its first download"
        ) from error
    # Zero low bytes compress to nothing. Buffers stay exact: a small variance would round to zero.
    for weight in network.backbone.parameters():
        rounded = weight.data.half().float()
        weight.data = torch.where(rounded.isfinite(), rounded, weight.data)
    # Rows added later for new classes are zero too, so it does not matter when a class becomes known.
    for weight in network.head.parameters():
        torch.nn.init.zeros_(weight)
    config = timm.data.resolve_model_data_config(network.backbone)
    return network, {"mean": config["mean"], "std": config["std"]}


def _sizes(network: Network, recipe: Recipe) -> tuple[Size, ...]:
    sizes = [_size(network, 0.0)]
    for ratio in sorted(set(recipe.prune) - {0.0}):
        from sunfed.learning.pruning import prune

        try:
            size = _size(prune(network, ratio)[0], ratio)
        except Exception as error:  # only trying shows whether an architecture survives losing channels
            log.warning("recipe.prune = %s is left out: this model cannot be pruned so (%s)", ratio, error)
            continue
        if size.macs < sizes[0].macs:
            sizes.append(size)
    return tuple(sizes)


def _size(network: Network, ratio: float) -> Size:
    values = sum(tensor.numel() for tensor in network.state_dict().values())
    return Size(prune=ratio, macs=count_macs(network), values=values)
