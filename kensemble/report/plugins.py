"""The reports of the `plugins` command."""

from itertools import groupby

from rich.text import Text

from kensemble.commands.plugins import NewPluginRecord, PluginRecord, PluginsRecord
from kensemble.report.terminal import Renderables, ReportTable, make_text, render_heading, render_output_line


def render_plugins(record: PluginsRecord) -> Renderables:
    if len({plugin.name for plugin in record.plugins}) == 1:
        for plugin in record.plugins:
            yield from _render_plugin_help(plugin)
        return
    for kind, plugins in groupby(record.plugins, lambda plugin: plugin.kind):
        yield render_heading(f"{kind}s")
        rows = []
        for plugin in plugins:
            options = [option.name for option in plugin.options] or plugin.suffixes
            rows.append([plugin.name, ", ".join(options), plugin.provider, plugin.summary])
        header = ["name", "suffixes" if kind == "loader" else "options", "provider", "summary"]
        yield ReportTable(header, rows, header[1:])
        yield Text()


def _render_plugin_help(plugin: PluginRecord) -> Renderables:
    kind = f"learned {plugin.kind}" if plugin.learned else plugin.kind
    yield render_heading(plugin.name, f"{kind}, from {plugin.provider}")
    yield make_text(plugin.help)
    if plugin.suffixes:
        yield make_text(f"Reads {' '.join(plugin.suffixes)}")
    if plugin.options:
        rows = [
            [option.name, "required" if option.required else repr(option.default), option.type]
            for option in plugin.options
        ]
        yield ReportTable(["option", "default", "type"], rows, ("default", "type"))
    yield Text()


def render_new_plugin(record: NewPluginRecord) -> Renderables:
    yield render_output_line(record.plugin, f", a working {record.kind} to edit")
    yield render_output_line(record.test, ", to run with pytest")
    yield make_text(f"Load it with --plugins {record.plugin}, or name it under `plugins` in a registry.")
