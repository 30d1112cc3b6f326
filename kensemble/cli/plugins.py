"""The arguments of `plugins`."""

from pathlib import Path
from typing import Any, ClassVar

import click

from kensemble.cli.common import PATH, execute_command, json_option, plugins_option
from kensemble.cli.completion import complete_kinds, complete_plugin_names


@click.command()
@click.argument("kind", shell_complete=complete_kinds)
@click.argument("name")
@click.option("--folder", "directory", type=PATH, default="plugins", show_default=True, help="Where to write them.")
@json_option
def new(kind: str, name: str, directory: Path, as_json: bool) -> None:
    """Write a working plugin and its test. Nothing is overwritten.

    KIND is loader, normalizer, combiner, postprocessor or metric.

    \b
    Examples:
      kensemble plugins new normalizer my_scale
      kensemble plugins new metric my_score --folder steps
    """
    from kensemble.commands.plugins import create_plugin_files
    from kensemble.report.plugins import render_new_plugin

    execute_command(lambda: create_plugin_files(kind, name, directory), render_new_plugin, as_json)


class _CommandWithActions(click.Command):
    """Dispatches `new` itself, because a click group would treat every NAME as a subcommand."""

    commands: ClassVar = {"new": new}

    def make_context(
        self, info_name: str | None, args: list[str], parent: click.Context | None = None, **extra: Any
    ) -> click.Context:
        if args[:1] and args[0] in self.commands:
            return self.commands[args[0]].make_context(f"{info_name} {args[0]}", args[1:], parent, **extra)
        return super().make_context(info_name, args, parent, **extra)


@click.command(cls=_CommandWithActions)
@click.argument("name", required=False, shell_complete=complete_plugin_names)
@plugins_option
@json_option
def plugins(name: str | None, plugins: tuple[Path, ...], as_json: bool) -> None:
    """Show the installed plugins, or start one of your own.

    NAME is a plugin or a kind. `plugins new KIND NAME` writes a working plugin with its test.

    \b
    Examples:
      kensemble plugins
      kensemble plugins greedy
      kensemble plugins normalizers --plugins my_plugins/
      kensemble plugins new combiner my_blend
    """
    from kensemble.commands.plugins import list_plugins
    from kensemble.registry.catalog import load_catalog
    from kensemble.report.plugins import render_plugins

    execute_command(lambda: list_plugins(load_catalog(plugins), name), render_plugins, as_json)
