"""Image backbones from timm: their pretrained weights, and features pooled from several of their layers."""

import json
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, get_args

import safetensors.torch
import timm
import torch
from pydantic import (
    AfterValidator,
    BaseModel,
    Field,
    FiniteFloat,
    PositiveFloat,
    StrictBool,
    StrictFloat,
    StrictInt,
    ValidationError,
)
from torch import nn
from torch.nn import functional

from sunfed.data.dataset import Architecture
from sunfed.data.tasks import PAPER_MODEL
from sunfed.errors import InputError, PeerError
from sunfed.records import Record

MAX_TAPPED_FEATURES = 3072  # a node's exact sums grow with the square of this
# Chosen on accuracy per joule. Other models take the size that they were trained at.
IMAGE_PX = {"resnet18": 128, "vit_small_patch14_dinov2": 154}
CONFIG, WEIGHTS = "config.json", "model.safetensors"
_LAYOUT = f"Give a timm model's folder, with {CONFIG} and {WEIGHTS} as on huggingface.co/timm"

Number = StrictBool | StrictInt | StrictFloat | None
WordKey = Literal["act_layer", "norm_layer", "global_pool", "pad_type", "stem_type"]
Tap = tuple[str, Literal[1, 2]]  # a layer, and the side of the grid that its output is pooled to


def _of_the_architecture(key: str) -> str:
    if key.startswith(("checkpoint", "pretrained", "cache")):
        raise ValueError("it tells timm where to load from")
    return key


class Arguments(Record):
    """What a card says about a timm model. Constructors take paths too, so text reaches only keys known to be safe."""

    numbers: dict[Annotated[str, AfterValidator(_of_the_architecture)], Number | tuple[Number, ...]] = {}
    words: dict[WordKey, Annotated[str, Field(pattern=r"^\w*$")]] = {}
    taps: tuple[Tap, ...] = ()
    tokens: bool = False


class Tapped(nn.Module):
    """Earlier layers' pooled outputs beside the last one's. They are less particular to the pretraining's classes."""

    def __init__(self, body: nn.Module, taps: tuple[Tap, ...]) -> None:
        super().__init__()
        self.body, self.taps = body, taps

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return torch.cat([part.flatten(1) for part in self.parts(images)], dim=1)

    def parts(self, images: torch.Tensor) -> list[torch.Tensor]:
        pooled: list[torch.Tensor] = []

        def pool(side: int, _layer: nn.Module, _inputs: object, output: torch.Tensor) -> None:
            pooled.append(_pool(output, side))

        hooks = [self.body.get_submodule(name).register_forward_hook(partial(pool, side)) for name, side in self.taps]
        try:
            last = self.body(images)
        finally:
            for hook in hooks:
                hook.remove()
        return [*pooled, last]


class Tokens(nn.Module):
    """A vision transformer's class token beside the mean of its patch tokens."""

    def __init__(self, body: nn.Module) -> None:
        super().__init__()
        self.body: Any = body

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        tokens = self.body.forward_features(images)
        return torch.cat([tokens[:, 0], tokens[:, self.body.num_prefix_tokens :].mean(dim=1)], dim=1)


def _pool(maps: torch.Tensor, side: int) -> torch.Tensor:
    if side == 1:
        return maps.mean(dim=(2, 3))
    # The same windows as adaptive pooling, which ONNX lacks for maps of odd size.
    size = int(maps.shape[2])
    return functional.avg_pool2d(maps, (size + 1) // 2, size // 2)


def in_registry(name: str) -> bool:
    """Only these names reach timm, which would take others for a path or a hub address."""
    return name in timm.list_models() or name in timm.list_models(include_tags=True)


def make(spec: Architecture, **source: Any) -> nn.Module:
    """Build a backbone. Its weights are random unless `source` holds timm's arguments for loading them."""
    try:
        arguments = Arguments.model_validate_json(spec.arguments)
    except ValidationError as error:
        raise PeerError(f"{spec.arguments!r} does not describe a timm model") from error
    if not in_registry(spec.architecture) or spec.image_px is None:
        raise PeerError(f"{spec} is not a model in the registry of timm {timm.__version__}")
    fixed_size = getattr(timm.get_pretrained_cfg(spec.architecture), "fixed_input_size", False)
    ours = {"pretrained": False, "num_classes": 0, "img_size": spec.image_px if fixed_size else None} | source
    given: dict[Any, Any] = {**arguments.numbers, **arguments.words, **ours}
    try:
        return wrap(timm.create_model(spec.architecture, **given), arguments)  # it drops arguments that are None
    except (TypeError, ValueError, AssertionError) as error:
        raise PeerError(f"timm {timm.__version__} cannot build {spec}: {error}") from error


def wrap(body: nn.Module, arguments: Arguments) -> nn.Module:
    if missing := {name for name, _ in arguments.taps} - dict(body.named_modules()).keys():
        raise PeerError(f"the model has no layer {min(missing)!r} in timm {timm.__version__}")
    if arguments.tokens:
        return Tokens(body)
    return Tapped(body, arguments.taps) if arguments.taps else body


def stage_names(body: nn.Module) -> list[str]:
    """Name the layer that ends each stage, from the input on."""
    layers = dict(body.named_modules())
    return [stage["module"] for stage in getattr(body, "feature_info", ()) if stage["module"] in layers]


@torch.no_grad()
def choose_taps(body: Any, example: torch.Tensor, arguments: Arguments) -> Arguments:
    """Add the richest features that fit, or else keep the pooled last layer alone."""
    room = MAX_TAPPED_FEATURES - body.eval()(example).shape[1]
    if getattr(body, "cls_token", None) is not None and getattr(body, "num_prefix_tokens", 0) > 0:
        tokens = body.forward_features(example)
        return arguments.changed(tokens=tokens.ndim == 3 and 2 * tokens.shape[2] <= MAX_TAPPED_FEATURES)
    stages = stage_names(body)
    if len(stages) < 2 or getattr(body, "output_fmt", "NCHW") != "NCHW":
        return arguments
    earlier = stages[-2]
    block = [(name, 1) for name in _blocks(body, stages[-1])[-2:-1]]
    shapes = _output_shapes(body, [earlier, *(name for name, _ in block)], example)
    for taps in ([(earlier, 2), *block], [(earlier, 1), *block], [(earlier, 1)]):
        are_maps = all(len(shapes[name]) == 4 and shapes[name][2] == shapes[name][3] >= side for name, side in taps)
        if are_maps and sum(shapes[name][1] * side**2 for name, side in taps) <= room:
            return arguments.changed(taps=tuple(taps))
    return arguments


def _blocks(body: nn.Module, stage: str) -> list[str]:
    for name in (stage, f"{stage}.blocks"):
        if isinstance(layer := dict(body.named_modules()).get(name), nn.Sequential):
            return [f"{name}.{child}" for child, _ in layer.named_children()]
    return []


def _output_shapes(body: nn.Module, names: list[str], example: torch.Tensor) -> dict[str, tuple[int, ...]]:
    shapes: dict[str, tuple[int, ...]] = dict.fromkeys(names, ())

    def note(name: str, _layer: nn.Module, _inputs: object, output: object) -> None:
        shapes[name] = getattr(output, "shape", ())

    hooks = [body.get_submodule(name).register_forward_hook(partial(note, name)) for name in names]
    body(example)
    for hook in hooks:
        hook.remove()
    return shapes


# Pretrained weights, by timm's name or from a folder. Only the coordinator loads them; nodes get its copy.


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
