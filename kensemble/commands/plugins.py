"""The `plugins` command: list the installed plugins, or create a working plugin with its test."""

import builtins
import inspect
import keyword
import os
import re
from dataclasses import dataclass
from importlib import resources
from importlib.util import find_spec
from pathlib import Path
from string import Template
from typing import Any

from kensemble._utils.formatting import format_path, suggest_choice
from kensemble.exceptions import KensembleError
from kensemble.io.atomic import open_atomic_output
from kensemble.plugin.manager import PluginCatalog
from kensemble.plugin.step import Plugin
from kensemble.plugin.traits import PLUGIN_KINDS
from kensemble.registry.catalog import load_catalog

_TEMPLATE_NAMES = ("np", "pl", "Path", "check", "tmp_path", "path", *PLUGIN_KINDS)  # used in the starter templates
_VALID_NAME = re.compile(r"(?!test_|conftest)[A-Za-z][A-Za-z0-9_]{0,63}")  # other file names are not loaded


@dataclass(frozen=True)
class OptionRecord:
    name: str
    type: str
    required: bool
    default: Any


@dataclass(frozen=True)
class PluginRecord:
    kind: str
    name: str
    provider: str
    summary: str
    help: str
    learned: bool
    options: list[OptionRecord]
    suffixes: list[str]


@dataclass(frozen=True)
class PluginsRecord:
    plugins: list[PluginRecord]


@dataclass(frozen=True)
class NewPluginRecord:
    kind: str
    name: str
    plugin: str
    test: str


def list_plugins(catalog: PluginCatalog, name: str | None = None) -> PluginsRecord:
    """Describe all plugins, or those whose name or kind is `name`."""
    plugins = [plugin for by_name in catalog.plugins.values() for _, plugin in sorted(by_name.items())]
    matches = [plugin for plugin in plugins if name in (None, plugin.name, plugin.kind, f"{plugin.kind}s")]
    if not matches:
        raise KensembleError(f"no plugin '{name}'. {suggest_choice(str(name), [plugin.name for plugin in plugins])}")
    return PluginsRecord([_describe_plugin(plugin) for plugin in matches])


def _describe_plugin(plugin: Plugin) -> PluginRecord:
    options = []
    for name, parameter in plugin.options.items():
        is_required = parameter.default is parameter.empty
        annotation = "" if parameter.annotation is parameter.empty else inspect.formatannotation(parameter.annotation)
        options.append(OptionRecord(name, annotation, is_required, None if is_required else parameter.default))
    return PluginRecord(
        kind=plugin.kind,
        name=plugin.name,
        provider=plugin.provider,
        summary=plugin.summary,
        help=inspect.getdoc(plugin.function) or "",
        learned=bool(plugin.traits.learned),
        options=options,
        suffixes=list(plugin.traits.suffixes),
    )


def create_plugin_files(kind: str, name: str, directory: Path) -> NewPluginRecord:
    """Write NAME.py and test_NAME.py in `directory` from the starter template of `kind`, overwriting nothing."""
    if kind not in PLUGIN_KINDS:
        raise KensembleError(f"no kind of plugin '{kind}'. {suggest_choice(kind, PLUGIN_KINDS)}")
    if not _VALID_NAME.fullmatch(name) or keyword.iskeyword(name):
        raise KensembleError(
            f"'{name}' cannot name a plugin: use letters, digits and _, such as my_step, with no test_ at the start"
        )
    plugin_path = directory / f"{name}.py"
    test_path = directory / f"test_{name}.py"
    for path in (plugin_path, test_path):
        if os.path.lexists(path):
            raise KensembleError(f"{format_path(path)} exists; choose another name, or remove it")
    installed = load_catalog().plugins[kind].get(name)
    if installed:
        raise KensembleError(f"there is a {kind} '{name}' already ({installed.provider}); choose another name")
    if name in _TEMPLATE_NAMES or hasattr(builtins, name) or find_spec(name):
        raise KensembleError(f"'{name}' would shadow a Python module or function of that name; try my_{name}")

    template = resources.files(__package__).joinpath("starters", f"{kind}.txt").read_text(encoding="utf-8")
    plugin_source, test_source = Template(template).substitute(name=name).split("---\n")
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise KensembleError(f"cannot create the directory {format_path(directory)}: {error.strerror}") from None
    with open_atomic_output(plugin_path) as plugin_file, open_atomic_output(test_path) as test_file:
        plugin_file.write(plugin_source.encode())
        test_file.write(test_source.encode())
    return NewPluginRecord(kind, name, format_path(plugin_path), format_path(test_path))
