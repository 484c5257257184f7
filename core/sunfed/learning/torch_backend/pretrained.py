"""Pretrained weights, by timm's name or from a folder. Only the coordinator loads them; nodes get its copy."""

import json
from pathlib import Path
from typing import Annotated, Any, NamedTuple, get_args

import safetensors.torch
import timm
import torch
from pydantic import BaseModel, Field, FiniteFloat, PositiveFloat, ValidationError
from torch import nn

from sunfed.data.dataset import Architecture
from sunfed.data.tasks import PAPER_MODEL
from sunfed.errors import InputError
from sunfed.learning.torch_backend.backbones import Arguments, WordKey, choose_taps, in_registry, make, wrap

# Chosen on accuracy per joule. Other models take the size that they were trained at.
IMAGE_PX = {"resnet18": 128, "vit_small_patch14_dinov2": 154}
CONFIG, WEIGHTS = "config.json", "model.safetensors"
_LAYOUT = f"Give a timm model's folder, with {CONFIG} and {WEIGHTS} as on huggingface.co/timm"


class Pretrained(NamedTuple):
    spec: Architecture
    backbone: nn.Module
    mean: tuple[float, ...]
    std: tuple[float, ...]


class _Config(BaseModel, protected_namespaces=()):
    model_args: dict[str, Any] | None = None
    pretrained_cfg: dict[str, Any] | None = None


class _Scaling(BaseModel):
    mean: Annotated[tuple[FiniteFloat, ...], Field(min_length=3, max_length=3)]
    std: Annotated[tuple[PositiveFloat, ...], Field(min_length=3, max_length=3)]
    input_size: tuple[int, int, Annotated[int, Field(ge=1, le=1024)]]


class _Source(NamedTuple):
    architecture: str
    arguments: Arguments
    scaling: _Scaling
    weights: dict[str, torch.Tensor] | None = None


def load(model: str, image_px: int | None, taps: bool) -> Pretrained:
    """`model` is a name, or a folder's absolute path. The architecture that comes back names no path."""
    source = _from_folder(Path(model)) if Path(model).is_absolute() else _by_name(model)
    image_px = image_px or _default_px(source)
    spec = Architecture(source.architecture, source.arguments.model_dump_json(exclude_defaults=True), image_px)
    overlay = None if source.weights is None else {"state_dict": dict(source.weights), "custom_load": False}
    example = torch.zeros(1, 3, image_px, image_px)
    try:
        body = make(spec, pretrained=True, pretrained_cfg_overlay=overlay)
        with torch.no_grad():
            body.eval()(example)
    except Exception as error:  # timm, its hub client and that client's transport each have their own errors
        offline = "" if overlay else ", and be online for its first download or give its folder"
        raise InputError(
            f"task.model = {model!r} could not be loaded at task.image_px = {image_px} ({str(error)[:300]}). "
            f"Choose a model that has pretrained weights and takes this size{offline}"
        ) from error
    # timm would leave a missing tensor at its random start.
    if source.weights is not None and (missing := body.state_dict().keys() - source.weights.keys()):
        raise InputError(f"task.model: {Path(model) / WEIGHTS} lacks the tensor {min(missing)!r}. {_LAYOUT}")
    arguments = choose_taps(body, example, source.arguments) if taps else source.arguments
    spec = spec._replace(arguments=arguments.model_dump_json(exclude_defaults=True))
    return Pretrained(spec, wrap(body, arguments), source.scaling.mean, source.scaling.std)


def _default_px(source: _Source) -> int:
    own_px = source.scaling.input_size[-1]
    if own_px != _registered_config(source.architecture)["input_size"][-1]:  # a folder's weights, trained at this size
        return own_px
    return IMAGE_PX.get(source.architecture.partition(".")[0], own_px)


def _by_name(name: str) -> _Source:
    if not in_registry(name):
        raise InputError(
            f"task.model = {name!r} is neither a folder nor in timm's registry. Give a name such as {PAPER_MODEL}"
        )
    return _Source(name, Arguments(), _Scaling.model_construct(**_registered_config(name)))


def _from_folder(folder: Path) -> _Source:
    """Reads safetensors only: timm's own loader for folders would also unpickle."""
    try:
        config = json.loads((folder / CONFIG).read_bytes())
        weights = safetensors.torch.load_file(folder / WEIGHTS)
    except (OSError, ValueError, safetensors.SafetensorError) as error:
        raise InputError(f"task.model = '{folder}' cannot be read ({error}). {_LAYOUT}") from error
    architecture = config.get("architecture") if isinstance(config, dict) else None
    if not isinstance(architecture, str) or not in_registry(architecture):
        raise InputError(
            f"task.model: {folder / CONFIG} has architecture = {architecture!r}, "
            f"which timm {timm.__version__} does not know. {_LAYOUT}"
        )
    try:
        parsed = _Config.model_validate(config)
        # Older exports keep the preprocessing at the top level.
        scaling = _Scaling.model_validate(_registered_config(architecture) | (parsed.pretrained_cfg or config))
        given = parsed.model_args or {}
        words = {key: given.pop(key) for key in get_args(WordKey) if key in given}
        arguments = Arguments(numbers=given, words=words)
    except ValidationError as error:
        first = error.errors()[0]
        outer, *inner = first["loc"]
        key = {"_Config": outer, "_Scaling": f"pretrained_cfg.{outer}"}.get(error.title) or f"model_args.{inner[0]}"
        raise InputError(
            f"task.model: {folder / CONFIG} has {key} = {first['input']!r}, which sunfed cannot use. "
            "Choose a model for RGB images with plain numbers as arguments, or define it in a task of your own"
        ) from error
    return _Source(architecture, arguments, scaling, weights)


def _registered_config(name: str) -> dict[str, Any]:
    return (timm.get_pretrained_cfg(name) or timm.models.PretrainedCfg()).to_dict()
