"""The form's controls for a model, by its card. With no card yet, they are what most models take."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any, get_args

from farm.spec import limits
from farm.spec.card import Card, InputKind, Parameter
from farm.spec.request import SOUNDTRACK, Format, ImageFormat, VideoFormat
from farm.spec.resolve import DEFAULT_CRF, FIELDS, formats_of

USUAL_INPUTS = ("inputs.image", "inputs.mask_image", "inputs.video")
OPENING_LABELS = {"image": "Start from a picture", "video": "Go on from a video"}
PICKERS: dict[InputKind, str] = {
    "image": "image/*,.heic",
    "mask": "image/*",
    "video": "video/*,.gif,.zip",
    "audio": "audio/*",
    "tensor": ".safetensors",
}


@dataclass(frozen=True)
class Control:
    param: str
    """The request's field, as an error would name it."""
    label: str
    default: Any = None
    kind: str = "number"
    hint: str = ""
    """Stands in an empty control that has no default."""
    choices: list[str] = field(default_factory=list)
    accept: str = ""
    required: bool = False

    @property
    def name(self) -> str:
        group, dot, member = self.param.partition(".")
        return f"{group}[{member}]" if dot else group


@dataclass(frozen=True)
class Controls:
    prompt: bool
    scenes: bool
    continues: bool
    """Whether a scene can go on from the one before. If not, each is a cut."""
    scene: list[Control]
    """What each scene may set for itself."""
    inputs: list[Control]
    common: list[Control]
    more: list[Control]
    arguments: list[Control]
    """The pipeline's other arguments and inputs, of which there may be dozens."""

    @property
    def first_scene(self) -> list[Control]:
        return [replace(control, param=f"first.{control.param}") for control in self.scene]


SEED = Control("seed", "Seed", kind="digits", hint="Random")
"""A browser's number field would round a seed above 2^53 when it is stepped."""


def controls_for(card: Card | None, max_priority: int, given: Collection[str]) -> Controls:
    """Choose the controls for a model. `given` names the fields that the form is filled with."""
    if card and card.filter:
        return _filter_controls(card, max_priority, given)
    motion = card.motion if card and "prompt" in card.parameters else None
    continuation = motion.continuation if motion else None
    inputs = [_input(name, card) for name in _input_names(card, given)]
    shown = [control for control in inputs if control.param in USUAL_INPUTS or control.required]
    return Controls(
        prompt=not card or "prompt" in card.parameters,
        scenes=bool(motion) and not (continuation and continuation.style == "native"),
        continues=bool(continuation),
        scene=_scene(card) if card else [],
        inputs=shown,
        common=[*_size(card), *_length(card), Control("n", "Outputs", 1), SEED],
        more=[*_sampling(card), *_output(card, max_priority)],
        arguments=[*_arguments(card), *(control for control in inputs if control not in shown)],
    )


def _filter_controls(card: Card, max_priority: int, given: Collection[str]) -> Controls:
    """A filter takes its size, rate and length from its source, unless it is told otherwise."""
    assert card.filter
    is_picture = "inputs.image" in given and "image" in card.inputs
    size_hint = f"The source's, times {card.filter.scale}" if card.filter.scale > 1 else "The source's"
    common = [Control(side, _label(side), hint=size_hint) for side in ("width", "height")]
    if not is_picture:
        rate_hint = "Doubled" if card.filter.interpolates else "The source's"
        common += [Control("fps", "Frames a second", hint=rate_hint), Control("seconds", "Seconds", hint="All")]
    formats = get_args(ImageFormat if is_picture else VideoFormat)
    return Controls(
        prompt=False,
        scenes=False,
        continues=False,
        scene=[],
        inputs=[replace(_input(name, card), required=len(card.inputs) == 1) for name in card.inputs],
        common=common,
        more=[Control("format", "Format", choices=list(formats)), *_delivery(max_priority)],
        arguments=_arguments(card),
    )


def size_text(width: int, height: int) -> str:
    return f"{width} × {height}"  # noqa: RUF001


def default_seconds(card: Card | None) -> float | None:
    """The length of a video model's usual clip."""
    if card is None or card.motion is None:
        return None
    return float(_default(card, "num_frames") or card.motion.window) / card.motion.fps


def _input_names(card: Card | None, given: Collection[str]) -> list[str]:
    if card:
        return card.inputs
    return ["image", "video"] if "inputs.video" in given else ["image"]


def _label(name: str) -> str:
    return name.replace("_", " ").capitalize()


def _input(name: str, card: Card | None) -> Control:
    label = _label(name)
    if card and card.motion and card.motion.continuation:
        label = OPENING_LABELS.get(name, label)
    input_kind = card.input_kinds.get(name, "image") if card else "image"
    required = bool(card and name in card.required_inputs)
    return Control(f"inputs.{name}", label, kind="file", accept=PICKERS[input_kind], required=required)


def _scene(card: Card) -> list[Control]:
    pictures = {"image": "Open on a picture", "last_image": "End on a picture"}
    controls = [
        Control(name, label, kind="file", accept=PICKERS["image"])
        for name, label in pictures.items()
        if name in card.inputs
    ]
    controls.append(Control("seed", "Own seed", kind="digits", hint="The job's"))
    if "negative_prompt" in card.parameters.keys() - card.ignored:
        controls.append(Control("negative_prompt", "Own negative prompt", kind="lines", hint="The job's"))
    return controls


def _default(card: Card | None, name: str) -> Any:
    return card.parameters[name].default if card and name in card.parameters else None


def _size(card: Card | None) -> list[Control]:
    if card and card.sizes:
        default = (_default(card, "width"), _default(card, "height"))
        if default not in card.sizes:
            default = card.sizes[0]
        choices = [size_text(*size) for size in card.sizes]
        if card.inputs:  # left unchosen, it follows an input's shape, so the default is a choice too
            return [Control("size", "Size", hint=f"Auto ({size_text(*default)})", choices=choices)]
        return [Control("size", "Size", size_text(*default), choices=choices)]
    if card and "width" not in card.parameters:
        return []
    return [Control(side, _label(side), _default(card, side), hint="Auto") for side in ("width", "height")]


def _length(card: Card | None) -> list[Control]:
    if seconds := default_seconds(card):
        return [Control("seconds", "Seconds", hint=f"{seconds:.3g}")]
    if card and card.sound:
        return [Control("seconds", "Seconds", card.sound.seconds)]
    if card:
        return []
    return [Control("seconds", "Seconds", hint="If it makes video")]


def _argument(name: str, parameter: Parameter) -> Control:
    if parameter.types == ["boolean"]:
        return Control(f"params.{name}", _label(name), parameter.default, choices=["true", "false"])
    numeric = set(parameter.types) <= {"integer", "number"}
    hint = "[…]" if parameter.types == ["array"] else ""
    return Control(f"params.{name}", _label(name), parameter.default, "number" if numeric else "text", hint)


def _sampling(card: Card | None) -> list[Control]:
    usual = [
        Control("negative_prompt", "Negative prompt", _default(card, "negative_prompt"), "lines"),
        Control("num_inference_steps", "Steps", _default(card, "num_inference_steps")),
        Control("guidance_scale", "Guidance", _default(card, "guidance_scale")),
    ]
    if card is None:
        return usual
    controls = [control for control in usual if control.param in card.parameters.keys() - card.ignored]
    if card.schedulers:
        controls.append(Control("scheduler", "Scheduler", choices=card.schedulers))
    return controls


def _arguments(card: Card | None) -> list[Control]:
    if card is None:
        return []
    return [_argument(name, value) for name, value in card.parameters.items() if name not in (*FIELDS, *card.ignored)]


def _output(card: Card | None, max_priority: int) -> list[Control]:
    controls = []
    if card and card.motion:
        controls += [
            Control("num_frames", "Frames", _default(card, "num_frames") or card.motion.window),
            Control("fps", "Frames a second", card.motion.fps),
            Control(f"inputs.{SOUNDTRACK}", "Soundtrack", kind="file", accept="audio/*,video/*"),
            Control("crf", "Compression (CRF)", DEFAULT_CRF),
        ]
    if card is None or (card.motion and card.motion.continuation):
        controls.append(Control("hold_colour", "Hold colours", default=False, choices=["true", "false"]))
    if card:
        formats = formats_of(card)
        controls.append(Control("format", "Format", formats[0], choices=formats))
    else:
        controls.append(Control("format", "Format", choices=list(get_args(Format))))
    if card and card.abilities.resumes and not card.sound:
        controls.append(Control("previews", "Previews", 0, choices=list(map(str, range(limits.PREVIEWS + 1)))))
    return [*controls, Control("compute_share", "Fast: share to run", hint="Auto"), *_delivery(max_priority)]


def _delivery(max_priority: int) -> list[Control]:
    return [
        Control("priority", f"Priority (up to {max_priority})", 0),
        Control("name", "File name", kind="text", hint="The job's id"),
        Control("webhook.url", "Webhook", kind="url", hint="https://"),
    ]
