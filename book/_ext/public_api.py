"""The public Python names and commands, with their types, defaults and descriptions.

A name is public if it is in `paperlib.__all__` or in `OTHER_NAMES`. A member is public
if `MEMBERS` lists it. A docstring never makes anything public.
"""

import inspect
import pkgutil
import re
from collections.abc import Callable
from dataclasses import dataclass, field, is_dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import typer
from annotationlib import Format, get_annotations
from docstrings import Docstring, merge_docstrings, parse_docstring

import paperlib
from paperlib.cli import app

OTHER_NAMES = [
    "paperlib.smoothing.evidence.Decision",
    "paperlib.smoothing.evidence.Evidence",
    "paperlib.abstention.attack.Attack",
    "paperlib.abstention.measuring.Neighborhood",
    "paperlib.abstention.tradeoff.Tradeoff",
    "paperlib.abstention.tradeoff.Rates",
    "paperlib.abstention.online.learn",
    "paperlib.abstention.online.History",
    "paperlib.abstention.online.ThresholdLearner",
    "paperlib.abstention.subspaces.random_subspaces",
    "paperlib.abstention.linear.LinearProbe",
    "paperlib.abstention.linear.LinearAttack",
    "paperlib.abstention.losses.simclr_loss",
    "paperlib.abstention.losses.supcon_loss",
    "paperlib.abstention.losses.soft_neighbor_loss",
]

_NOISE_MEMBERS = "kurtosis sample add_to pdf cdf"
_RADIUS_MEMBERS = "l1_radius l2_radius linf_radius box_l1_radius exact_l2_radius"
_CLASSIFIER_MEMBERS = "certify certify_at predict evaluate sample"
# Every public class has an entry: its public attributes and methods, in order.
MEMBERS = {
    "AbstainingNeighbors": (
        "kept_ classes_ abstain_label_ "
        "fit predict score nearest critical_tau attack measure"
    ),
    "AbstainingNeighborsCV": "tau_ tradeoff_ fit",
    "Attack": "critical_tau point rival",
    "Certificate": (
        "label l1 l2 linf constant_l1 constant_l2 constant_linf evaluations "
        "n alpha seed precision guarantee evidence options alone"
    ),
    "CertifyingNoise": f"sample {_RADIUS_MEMBERS}",
    "Decision": "certified label evaluations certificate",
    "Evaluation": (
        "certificate true_labels indices caption accuracy accuracy_interval "
        "acr acr_interval certified_accuracy certified_accuracy_interval "
        "with_options save"
    ),
    "Evidence": "certificate",
    "Gaussian": f"{_NOISE_MEMBERS} {_RADIUS_MEMBERS}",
    "History": "pick",
    "Hybrid": f"{_CLASSIFIER_MEMBERS} complete",
    "LinearAttack": "length point",
    "LinearProbe": "fit predict attack",
    "Neighborhood": "measure",
    "NoisyLoss": "",
    "NormalUniform": f"sigma {_NOISE_MEMBERS}",
    "PaperlibError": "",
    "RadiusLoss": "",
    "Rates": "natural_error robust_error abstention",
    "RobustLossScorer": "",
    "Smoothed": _CLASSIFIER_MEMBERS,
    "ThresholdLearner": "draw update",
    "Tradeoff": (
        "natural_error robust_error abstention loss at best_tau tau_for_abstention"
    ),
    "TrainingResult": "model history validation_noise",
    "Uniform": f"{_NOISE_MEMBERS} {_RADIUS_MEMBERS}",
}
# The library creates the instances of these, so their constructors are not public.
RESULT_CLASSES = {
    *("Attack", "Certificate", "Decision", "Evaluation", "Evidence", "History"),
    *("LinearAttack", "LinearProbe", "Rates", "Tradeoff", "TrainingResult"),
}

DEFAULT_IN_HELP = re.compile(r"\s*\[default: (.*)\]", re.DOTALL)


@dataclass(frozen=True)
class Field:
    """A parameter, attribute or return value. A required one has no `default`."""

    name: str
    type_name: str
    description: str
    default: str | None = None


@dataclass
class Entry:
    """A class, function, method or command."""

    name: str
    description: str
    signature: str = ""
    parameters: list[Field] = field(default_factory=list)
    attributes: list[Field] = field(default_factory=list)
    returns: Field | None = None
    raises: dict[str, str] = field(default_factory=dict)
    methods: list["Entry"] = field(default_factory=list)
    implementation: object = None


@cache
def load_type_aliases() -> dict[str, str]:
    """Map each type alias in the library's source to its definition."""
    aliases = {}
    for path in sorted(Path(paperlib.__file__).parent.rglob("*.py")):
        if path.parent.name == "cli":  # Its aliases are options.
            continue
        source = path.read_text("utf-8")
        pattern = r"^(?:type )?([A-Z][a-z]\w*) = ([\w.]+(?:\[| \|).*)$"
        for name, definition in re.findall(pattern, source, re.MULTILINE):
            aliases[name] = definition.partition("#")[0].strip()
    return aliases


def format_type(annotation: object) -> str:
    """Return an annotation's source text, with the library's aliases expanded."""
    if annotation is inspect.Parameter.empty:
        return ""
    if not isinstance(annotation, str):
        annotation = inspect.formatannotation(annotation)
    aliases = load_type_aliases()

    def expand_alias(match: re.Match[str]) -> str:
        return format_type(aliases[match[0]]) if match[0] in aliases else match[0]

    unquoted = re.sub(r"""^['"](.*)['"]$""", r"\1", annotation)
    return re.sub(r"(?<![\w.'\"])\w+", expand_alias, unquoted)


def get_library_bases(cls: type) -> list[type]:
    return [base for base in cls.__mro__ if base.__module__.startswith("paperlib")]


def get_member_docstring(cls: type, name: str) -> Docstring:
    """Parse a member's docstring, completed from the members that it overrides."""
    members = [
        vars(base)[name] for base in get_library_bases(cls) if name in vars(base)
    ]
    return merge_docstrings([parse_docstring(member.__doc__) for member in members])


def get_signature(function: Callable[..., Any]) -> inspect.Signature:
    # As source text: some annotations name types that are imported only for mypy.
    return inspect.signature(function, annotation_format=Format.STRING)


def describe_callable(
    name: str, function: Callable[..., Any], docstring: Docstring
) -> Entry:
    """Combine the signature of `function` with its parsed `docstring`."""
    signature = get_signature(function)
    entry = Entry(name, docstring.description, raises=docstring.raises)
    entry.implementation = function
    bare_parameters = []
    for parameter in signature.parameters.values():
        if parameter.name == "self":
            continue
        bare_parameter = parameter.replace(annotation=parameter.empty)
        bare_parameters.append(bare_parameter)
        label, _, default = str(bare_parameter).partition("=")
        description = docstring.arguments.get(parameter.name, "")
        type_name = format_type(parameter.annotation)
        entry.parameters.append(
            Field(label, type_name, description, default or None)
        )
    entry.signature = f"{name}{inspect.Signature(bare_parameters)}"
    return_type = format_type(signature.return_annotation)
    if return_type != "None" and not inspect.isclass(function):
        entry.returns = Field("", return_type, docstring.returns)
    return entry


def describe_attribute(cls: type, name: str, class_docstring: Docstring) -> Field:
    """Describe a property, a dataclass field or an attribute that a method sets."""
    member = inspect.getattr_static(cls, name, None)
    description = class_docstring.attributes.get(name, "")
    annotations = {}
    for base in reversed(get_library_bases(cls)):
        annotations |= get_annotations(base, format=Format.STRING)
    annotation = annotations.get(name, inspect.Parameter.empty)
    if isinstance(member, property | cached_property):
        getter = member.fget if isinstance(member, property) else member.func
        annotation = get_signature(getter).return_annotation
        description = get_member_docstring(cls, name).description or description
    elif name not in annotations and name not in class_docstring.attributes:
        raise AttributeError(
            f"MEMBERS lists {cls.__name__}.{name}, which is not a method, a "
            "property, an annotated field or an entry under Attributes"
        )
    return Field(name, format_type(annotation), description)


def describe_class(name: str, cls: type) -> Entry:
    """Describe the constructor of `cls`, and the members that `MEMBERS` lists."""
    docstrings = [parse_docstring(base.__doc__) for base in get_library_bases(cls)]
    docstring = merge_docstrings(
        [*docstrings, get_member_docstring(cls, "__init__")]
    )
    if is_dataclass(cls):  # A field is both an argument and an attribute.
        docstring.arguments = docstring.attributes | docstring.arguments
        docstring.attributes = docstring.arguments | docstring.attributes
    if cls.__name__ in RESULT_CLASSES or issubclass(cls, Exception):
        entry = Entry(name, docstring.description, f"class {name}")
    else:
        entry = describe_callable(name, cls, docstring)
    entry.implementation = cls
    for member_name in MEMBERS.get(cls.__name__, "").split():
        member = getattr(cls, member_name, None)
        if inspect.isroutine(member) and callable(member):
            method_name = f"{cls.__name__}.{member_name}"
            method_docstring = get_member_docstring(cls, member_name)
            entry.methods.append(
                describe_callable(method_name, member, method_docstring)
            )
        else:
            entry.attributes.append(describe_attribute(cls, member_name, docstring))
    return entry


def describe_python_api() -> list[Entry]:
    """Describe each public name, under its shortest import path."""
    names = [f"paperlib.{name}" for name in paperlib.__all__]
    for name in OTHER_NAMES:
        if name.rpartition(".")[2] not in paperlib.__all__:
            names.append(name)
    entries = []
    for name in names:
        value = pkgutil.resolve_name(name)
        if inspect.isclass(value):
            entries.append(describe_class(name, value))
        else:
            entries.append(
                describe_callable(name, value, parse_docstring(value.__doc__))
            )
    return entries


def get_option_default(parameter: Any) -> str | None:
    """Return the default of a Typer parameter as text, or None if it is required."""
    match = DEFAULT_IN_HELP.search(parameter.help or "")
    if parameter.required:
        return None
    if match:
        return match[1]
    if isinstance(parameter.show_default, str):
        return parameter.show_default
    if isinstance(parameter.default, bool):
        if not parameter.secondary_opts:
            return "on" if parameter.default else "off"
        flags = parameter.opts if parameter.default else parameter.secondary_opts
        return flags[0]
    return "not set" if parameter.default is None else f"`{parameter.default}`"


def describe_option(parameter: Any) -> Field:
    """Describe a Typer option or positional argument."""
    annotation = inspect.formatannotation(parameter.type_descriptor.annotation)
    type_name = re.sub(r"^list\[(.*)\]$", r"\1", annotation.replace("pathlib.", ""))
    if parameter.param_type_name == "argument":
        name = parameter.metavar or parameter.name.upper()
    else:
        name = ", ".join(parameter.opts + parameter.secondary_opts)
        if parameter.is_flag:
            type_name = "flag"
    if parameter.multiple or parameter.nargs == -1:
        type_name += ", repeatable"
    description = DEFAULT_IN_HELP.sub("", parameter.help or "").strip()
    return Field(name, type_name, description, get_option_default(parameter))


def describe_commands() -> list[Entry]:
    """Describe each command of the command line."""
    entries = []
    for command_name, command in typer.main.get_command(app).commands.items():
        name = f"paperlib {command_name}"
        options = [
            describe_option(item) for item in command.params if not item.hidden
        ]
        usage = f"{name} [OPTIONS]"
        for option in options:
            if not option.name.startswith("-"):
                is_required = option.default is None
                usage += f" {option.name}" if is_required else f" [{option.name}]"
        entries.append(Entry(name, inspect.cleandoc(command.help), usage, options))
    return entries


def list_entries() -> list[Entry]:
    """Return every command, class, function and method."""
    entries = describe_commands() + describe_python_api()
    return entries + [method for entry in entries for method in entry.methods]


def find_undocumented_arguments() -> list[str]:
    """List each argument or option that lacks a description or a type."""
    return [
        f"{entry.name}({parameter.name})"
        for entry in list_entries()
        for parameter in entry.parameters
        if not (parameter.description and parameter.type_name)
    ]


def find_undocumented_results() -> list[str]:
    """List each return value or attribute that lacks a description.

    A summary that starts with "Return" describes the return value.
    """
    names = []
    for entry in list_entries():
        for attribute in entry.attributes:
            if not attribute.description:
                names.append(f"{entry.name}.{attribute.name}")
        if entry.returns is None or entry.returns.type_name == "Self":
            continue
        if not (
            entry.returns.description or entry.description.startswith("Return")
        ):
            names.append(f"{entry.name}()")
    return names
