"""Collect plugins through pluggy into an immutable catalog."""

import hashlib
import os
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib.metadata import entry_points
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import pluggy

from kensemble._utils.formatting import format_path
from kensemble.exceptions import KensembleError, PluginError
from kensemble.plugin import hookspecs
from kensemble.plugin.decorators import get_declared_plugins, get_function_name, unwrap_partial
from kensemble.plugin.step import BUILTIN_PROVIDER, Plugin, Step, call_plugin
from kensemble.plugin.traits import PLUGIN_KINDS, PluginKind

PluginsByKind = dict[PluginKind, dict[str, Plugin]]
PLUGIN_MODULE_PREFIX = "kensemble_plugin_"  # of the modules that plugin files are loaded as
_IGNORED_FILE_PREFIXES = ("_", ".", "test_", "conftest")
_PICKLE_NAME_PATTERN = re.compile(r"\.(pkl|pickle|joblib|p)(\.(gz|zip|bz2|xz|z))?$", re.IGNORECASE)


@dataclass(frozen=True)
class PluginCatalog:
    plugins: PluginsByKind  # a user's plugin replaces the built-in of the same kind and name
    builtins: PluginsByKind
    files: tuple[Path, ...] = ()  # the plugin files that were executed

    def create_step(self, kind: PluginKind, name: str, per: str | None = None) -> Step:
        """Return the built-in step `name` with its default options, even if a user's plugin has that name."""
        return Step(self.builtins[kind][name], per=per)

    def list_postprocessors(self) -> dict[str, Plugin]:
        """Return the post-processors and the normalizers, which can serve as post-processors; a user's come first."""
        plugins = self.plugins["normalizer"] | self.plugins["postprocessor"]
        for name, normalizer in self.plugins["normalizer"].items():
            if normalizer.provider != BUILTIN_PROVIDER and plugins[name].provider == BUILTIN_PROVIDER:
                plugins[name] = normalizer
        return plugins

    def describe_overrides(self) -> list[str]:
        """Return a note for each built-in that a user's plugin replaces."""
        return [
            f"{kind} '{name}' from {plugin.provider} is used in place of the built-in"
            for kind, plugins in self.plugins.items()
            for name, plugin in plugins.items()
            if self.builtins[kind].get(name, plugin) is not plugin
        ]

    def find_loader(self, path: Path) -> Step:
        """Return the loader with the longest matching suffix; at equal length, a user's precedes a built-in."""
        loaders = [*self.plugins["loader"].values()]
        priorities = {}
        for loader in loaders:
            lengths = [len(suffix) for suffix in loader.traits.suffixes if path.name.lower().endswith(suffix.lower())]
            if lengths:
                priorities[loader] = (max(lengths), loader.provider != BUILTIN_PROVIDER)
        has_plugin_loader = any(loader.provider != BUILTIN_PROVIDER for loader in priorities)
        if _PICKLE_NAME_PATTERN.search(path.name) and not has_plugin_loader:
            raise KensembleError(
                f"{format_path(path)}: a pickle is never loaded, because that can run code. If you trust the file, "
                "load it yourself (pd.read_pickle or joblib.load), then save a DataFrame with to_parquet, or an array "
                "with np.save"
            )
        if not priorities:
            suffixes = " ".join(sorted(suffix for loader in loaders for suffix in loader.traits.suffixes))
            raise KensembleError(f"{format_path(path)}: no loader reads '{path.suffix}' files. Known: {suffixes}")
        best = [loader for loader, priority in priorities.items() if priority == max(priorities.values())]
        if len(best) > 1:
            names = " and ".join(sorted(f"'{loader.name}' ({loader.provider})" for loader in best))
            raise KensembleError(f"{format_path(path)}: the loaders {names} both claim it")
        return Step(best[0])


def collect_plugins(builtin_modules: Sequence[ModuleType], paths: Sequence[Path]) -> PluginCatalog:
    """Collect from `builtin_modules`, the `kensemble` entry points, and the files or directories in `paths`."""
    files = tuple(dict.fromkeys(file.resolve() for path in paths for file in list_plugin_files(path)))
    providers: list[tuple[str, Any]] = []
    for entry_point in entry_points(group="kensemble"):
        provider = f"package {entry_point.dist.name if entry_point.dist else entry_point.name}"
        providers.append((provider, call_plugin(provider, entry_point.load)))
    for file in files:
        provider = format_path(file)
        providers.append((provider, call_plugin(provider, _execute_plugin_file, file)))

    builtins = _call_hooks([(BUILTIN_PROVIDER, module) for module in builtin_modules])
    plugins = {kind: dict(builtins[kind]) for kind in PLUGIN_KINDS}
    for kind, user_plugins in _call_hooks(providers).items():
        for name, plugin in user_plugins.items():
            is_reimported_builtin = name in builtins[kind] and builtins[kind][name].function is plugin.function
            if not is_reimported_builtin:
                plugins[kind][name] = plugin
    return PluginCatalog(plugins, builtins, files)


def list_plugin_files(path: Path) -> list[Path]:
    if path.is_dir():
        return sorted(file for file in path.glob("*.py") if not file.name.startswith(_IGNORED_FILE_PREFIXES))
    if path.suffix.lower() != ".py" or not path.is_file():
        raise KensembleError(f"{format_path(path)}: no such plugin directory or .py file")
    return [path]


def convert_to_plugins(item: Any, kind: PluginKind) -> list[Plugin]:
    """Convert a `Plugin`, a decorated function or an undecorated one to plugins of `kind`."""
    if isinstance(item, Plugin):
        return [item]
    if not callable(item):
        raise TypeError(f"a {kind} must be a function or a Plugin, not {type(item).__name__}")
    # A partial inherits the traits of the function that it wraps.
    declared = get_declared_plugins(item) or get_declared_plugins(unwrap_partial(item))
    plugins = [replace(plugin, function=item) for plugin in declared if plugin.kind == kind]
    return plugins or [Plugin(kind, get_function_name(item), item)]


def _execute_plugin_file(file: Path) -> ModuleType:
    # The source is compiled every time: cached bytecode would miss a same-size edit made within one second.
    module = ModuleType(f"{PLUGIN_MODULE_PREFIX}{hashlib.sha256(os.fsencode(file)).hexdigest()[:16]}")
    module.__file__ = str(file)
    sys.modules[module.__name__] = module
    exec(compile(file.read_bytes(), file, "exec", dont_inherit=True), vars(module))
    return module


def _call_hooks(providers: Sequence[tuple[str, Any]]) -> PluginsByKind:
    """Register each (provider name, module) with pluggy, and return the plugins that their hooks provide."""
    manager = pluggy.PluginManager("kensemble")
    manager.add_hookspecs(hookspecs)
    try:
        for index, (provider, module) in enumerate(providers):
            manager.register(_create_decorator_hooks(module), f"decorators {index}:{provider}")
            if provider != BUILTIN_PROVIDER and not manager.is_registered(module):
                manager.register(module, f"hooks {index}:{provider}")
        manager.check_pending()
    except pluggy.PluginValidationError as error:
        hook_names = ", ".join(f"kensemble_{kind}s" for kind in PLUGIN_KINDS)
        raise PluginError(f"{error}. The hooks are {hook_names}, and take no arguments.") from None
    return {kind: _call_hook(manager, kind) for kind in PLUGIN_KINDS}


def _create_decorator_hooks(module: Any) -> SimpleNamespace:
    """Return hook implementations that provide the decorated functions of `module`."""
    members = [module, *getattr(module, "__dict__", {}).values()]
    plugins = [plugin for member in members for plugin in get_declared_plugins(member)]

    def create_hook(kind: PluginKind) -> Any:
        return hookspecs.hookimpl(lambda: [plugin for plugin in plugins if plugin.kind == kind])

    return SimpleNamespace(**{f"kensemble_{kind}s": create_hook(kind) for kind in {plugin.kind for plugin in plugins}})


def _call_hook(manager: pluggy.PluginManager, kind: PluginKind) -> dict[str, Plugin]:
    def list_plugins(hook: Any) -> list[Plugin]:
        return [plugin for item in hook() or () for plugin in convert_to_plugins(item, kind)]

    plugins: dict[str, Plugin] = {}
    for implementation in getattr(manager.hook, f"kensemble_{kind}s").get_hookimpls():
        provider = implementation.plugin_name.partition(":")[2]
        for plugin in call_plugin(provider, list_plugins, implementation.function):
            existing = plugins.setdefault(plugin.name, replace(plugin, provider=provider))
            # The same function appears twice when one module imports it from another.
            if existing.function is not plugin.function:
                raise KensembleError(
                    f"{kind} '{plugin.name}' comes from both {existing.provider} and {provider}; rename one of them"
                )
            if kind == "metric" and plugin.traits.higher_is_better is None:
                raise PluginError(
                    f"{provider}: metric '{plugin.name}' must say @metric(higher_is_better=True or False)"
                )
    return plugins
