"""The arguments of `schema`."""

from pathlib import Path

import click

from kensemble.cli.common import execute_command, plugins_option


@click.command()
@plugins_option
@click.option("--json", is_flag=True, hidden=True, expose_value=False)
def schema(plugins: tuple[Path, ...]) -> None:
    """Print the registry's JSON Schema, for editors.

    \b
    Examples:
      kensemble schema > kensemble.schema.json
      kensemble schema --plugins my_plugins/
    """
    from kensemble.commands.schema import create_registry_schema
    from kensemble.registry.catalog import load_catalog

    execute_command(lambda: create_registry_schema(load_catalog(plugins)), lambda record: (), as_json=True)
