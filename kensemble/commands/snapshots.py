"""Take a snapshot of a build, load a snapshot as a registry with its fit, and find what has changed since."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from importlib import metadata
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from kensemble._utils.formatting import format_path
from kensemble._utils.notes import collect_notes
from kensemble._utils.serialization import to_json_data
from kensemble.checks import Check
from kensemble.commands.build import BuildResult
from kensemble.commands.leaderboard import set_leaderboard_weights
from kensemble.commands.nested_blends import build_nested_source
from kensemble.commands.remote import RemoteSourceResolver
from kensemble.commands.runs import RunRecord
from kensemble.data.inputs import compute_file_digest
from kensemble.data.metadata_values import MetadataType
from kensemble.exceptions import KensembleError
from kensemble.io.table import TableInput
from kensemble.ledger.models import ModelSerializationError, decode_model, encode_model
from kensemble.ledger.probes import create_probes, verify_probes
from kensemble.ledger.recipe import map_recipe_paths, serialize_blend
from kensemble.ledger.snapshot import Snapshot, make_absolute_path, make_relative_path
from kensemble.pipeline.blend import FittedBlend
from kensemble.pipeline.checks.output import Expectations
from kensemble.pipeline.fit import FittedPipeline
from kensemble.pipeline.output import LabelEncoding
from kensemble.pipeline.scale import OutputSteps
from kensemble.pipeline.source_subset import find_used_sources, restrict_fit
from kensemble.plugin.manager import PluginCatalog
from kensemble.plugin.step import BUILTIN_PROVIDER
from kensemble.registry.resolved import (
    BOTH_SIDES,
    OOF_SIDE,
    TEST_SIDE,
    BlendSpec,
    ExternalSource,
    ResolvedRegistry,
    SideName,
    SourceRequest,
)
from kensemble.registry.resolver import resolve_registry
from kensemble.registry.steps import parse_step

_REMOTE_INPUT_PREFIX = "source:"  # starts the name of a downloaded input, which has no permanent path
# A key of `Snapshot.fit`: true if omitting the unused sources changes the output.
READS_ALL_SOURCES_KEY = "reads_all_sources"
_TRAINING_KEYS = ("labels", "cv", "metric")


def take_snapshot(result: BuildResult, base: Path, for_freezing: bool = False) -> Snapshot:
    """Return the snapshot of `result`, with paths relative to `base`.

    With `for_freezing`, a model that cannot be stored is an error, and the sources' profiles are stored too.
    """
    sources = result.blend.sources
    return Snapshot(
        recipe=to_json_data(serialize_blend(result.registry, result.blend, result.path, base)),
        weights={source.name: source.learned_weight for source in sources if source.learned_weight is not None},
        fit=_encode_fit(result, for_freezing),
        inputs=_name_input_digests(result, base),
        plugins=collect_plugin_digests(result.registry.catalog, base),
        parts={
            source.name: take_snapshot(source.external.build_result, base, for_freezing)
            for source in sources
            if source.external and source.external.build_result
        },
    )


def _name_input_digests(result: BuildResult, base: Path) -> dict[str, str]:
    """Return the input digests by stored name, without the temporary files of nested blends."""
    external_names: dict[TableInput, str | None] = {}
    for source in result.blend.sources:
        if source.external is None:
            continue
        for side, files in source.external.files.items():
            for index, table in enumerate(files.inputs):
                name = f"{_REMOTE_INPUT_PREFIX}{source.name}/{side}/{index}"
                external_names[table] = None if source.external.build_result else name
    digests = {}
    for path, digest in result.input_digests.items():
        stored_name = external_names.get(path, make_relative_path(path, base))
        if stored_name:
            digests[stored_name] = digest
    return digests


def collect_plugin_digests(catalog: PluginCatalog, base: Path) -> dict[str, str]:
    """Return the digest of each plugin file, and the version of each installed package that provides a plugin."""
    providers = {plugin.provider for plugins in catalog.plugins.values() for plugin in plugins.values()}
    digests = {make_relative_path(path, base.resolve()): _compute_digest(path) for path in catalog.files}
    for provider in sorted(providers):
        if provider.startswith("package "):
            with suppress(metadata.PackageNotFoundError):
                digests[provider] = metadata.version(provider.removeprefix("package "))
    return digests


def _encode_fit(result: BuildResult, for_freezing: bool) -> dict[str, Any] | None:
    """Return `Snapshot.fit`, which is None if a model cannot be stored."""
    fit = result.fit
    output_steps = fit.steps or OutputSteps(result.blend.postprocess)
    steps = (result.blend.combine, *output_steps.postprocess)
    try:
        models = {segment: encode_model(model, steps) for segment, model in fit.models.items()}
    except ModelSerializationError:
        if for_freezing:
            raise
        return None
    probes = {
        segment.name: encode_model(create_probes(fit.models[segment.name], segment.preds, fit.metadata_types), steps)
        for segment in result.record.segments
        if segment.name in fit.models
    }
    stored = {"models": models, "probes": probes, "spelling": to_json_data(fit.label_encoding)}
    if output_steps != OutputSteps(result.blend.postprocess):
        stored["postprocess"] = to_json_data([step.to_registry_value() for step in output_steps.postprocess])
        stored["transform_start"] = output_steps.transform_start
        stored["builtin_postprocess"] = [
            index for index, step in enumerate(output_steps.postprocess) if step.plugin.provider == BUILTIN_PROVIDER
        ]
    if fit.metadata_types:
        stored["metadata_types"] = dict(fit.metadata_types)
    if for_freezing:
        stored["columns"] = list(fit.columns)
        stored["expectations"] = asdict(fit.expectations)
    return stored


def _decode_fit(stored: Mapping[str, Any], registry: ResolvedRegistry) -> FittedBlend:
    """Invert `_encode_fit`, and verify each model against its probe rows."""
    output_steps = _decode_output_steps(stored, registry)
    steps = (registry.blend.combine, *output_steps.postprocess)
    models = decode_model({"mapping": stored["models"]}, steps)
    label_encoding = decode_model({"mapping": stored["spelling"]}, steps)
    needs_models = bool(models) or any(step.is_learned for step in steps)
    if (
        (needs_models and models.keys() != registry.segments.keys())
        or not all(isinstance(model, FittedPipeline) for model in models.values())
        or not label_encoding.keys() <= vars(LabelEncoding()).keys()
    ):
        raise KensembleError("the stored model is damaged")
    try:
        expectations = TypeAdapter(Expectations).validate_python(stored.get("expectations", {}))
        metadata_types = TypeAdapter(dict[str, MetadataType]).validate_python(stored.get("metadata_types", {}))
        columns = TypeAdapter(tuple[str, ...]).validate_python(stored.get("columns", ()))
    except ValidationError:
        raise KensembleError("the stored source statistics are damaged") from None
    probes = decode_model({"mapping": stored.get("probes", {})}, steps)
    for segment, model in models.items():
        verify_probes(model, probes.get(segment, []), metadata_types, registry.checks)
    return FittedBlend(models, LabelEncoding(**label_encoding), expectations, output_steps, metadata_types, columns)


def _decode_output_steps(stored: Mapping[str, Any], registry: ResolvedRegistry) -> OutputSteps:
    """Return the steps that ran after the combiner. They are stored only where they differ from the recipe's."""
    if "postprocess" not in stored:
        return OutputSteps(registry.blend.postprocess)
    builtin_indices = stored.get("builtin_postprocess", [])
    has_lists = isinstance(stored["postprocess"], list) and isinstance(builtin_indices, list)
    if not (has_lists and isinstance(stored.get("transform_start"), int)):
        raise KensembleError("the stored post-processors are damaged")
    # A built-in that the host inserted stays built-in, even if a user's plugin has its name.
    builtin_catalog = replace(registry.catalog, plugins=registry.catalog.builtins)
    postprocess = tuple(
        parse_step(step, "postprocessor", builtin_catalog if index in builtin_indices else registry.catalog)
        for index, step in enumerate(stored["postprocess"])
    )
    return OutputSteps(postprocess, stored["transform_start"])


def drop_training_keys(snapshot: Snapshot) -> Snapshot:
    """Remove the keys that only fitting needs, so that neither their files nor the metric's plugin is required."""
    recipe = {key: value for key, value in snapshot.recipe.items() if key not in _TRAINING_KEYS}
    recipe["sources"] = {
        name: {key: value for key, value in source.items() if key != "oof"}
        for name, source in recipe["sources"].items()
    }
    parts = {name: drop_training_keys(part) for name, part in snapshot.parts.items()}
    return replace(snapshot, recipe=recipe, parts=parts)


def list_later_checks(snapshot: Snapshot) -> tuple[str, ...]:
    """Return every check for a run that was recorded before checks existed, so that it can be reproduced."""
    return () if "skip_checks" in snapshot.recipe else tuple(map(str, Check))


@dataclass(frozen=True)
class SnapshotLoader:
    """Loads snapshots. Only `plugins` are run, never code that a snapshot names."""

    base: Path  # the base of the snapshot's relative paths
    plugins: Sequence[Path] = ()
    cache: bool = True
    skip_checks: Sequence[str] = ()  # in addition to those in the snapshot
    remote: RemoteSourceResolver = field(default_factory=RemoteSourceResolver)
    used_sources_only: bool = False  # whether to omit the sources that do not affect the predictions

    def load_snapshot(self, snapshot: Snapshot) -> tuple[ResolvedRegistry, FittedBlend | None]:
        """Return the registry and its fit. If no fit is stored, it is None and the registry has its OOF files."""
        if snapshot.fit is None:
            return self._load_registry(snapshot, BOTH_SIDES), None
        if not self.used_sources_only:
            registry = self._load_registry(snapshot, TEST_SIDE)
            return registry, _decode_fit(snapshot.fit, registry)
        blend, fit, used_names = self._find_used_sources(snapshot)
        sources = {
            name: source if name in used_names else source | {"enabled": False}
            for name, source in snapshot.recipe["sources"].items()
        }
        registry = self._load_registry(replace(snapshot, recipe=snapshot.recipe | {"sources": sources}), TEST_SIDE)
        return registry, restrict_fit(fit, blend, used_names)

    def load_oof_registry(self, snapshot: Snapshot) -> ResolvedRegistry:
        """Return the registry with only its OOF files, for fitting it again."""
        return self._load_registry(snapshot, OOF_SIDE)

    def list_used_sources(self, snapshot: Snapshot) -> list[str]:
        """Return those of `snapshot.list_file_sources()` that affect its predictions, without reading any of them."""
        _, _, used_names = self._find_used_sources(snapshot)
        names = []
        for name in used_names:
            if name in snapshot.parts:
                names += [f"{name}/{inner_name}" for inner_name in self.list_used_sources(snapshot.parts[name])]
            else:
                names.append(name)
        return names

    def build_source(self, snapshot: Snapshot, request: SourceRequest) -> ExternalSource:
        """Build `snapshot` as the source of another blend. It is fitted again if `request` needs its OOF."""
        if request.needs_oof:
            return build_nested_source(self._load_registry(snapshot, request.sides), request, self.cache)
        registry, fit = self.load_snapshot(snapshot)
        return build_nested_source(registry, request, self.cache, fit)

    def _find_used_sources(self, snapshot: Snapshot) -> tuple[BlendSpec, FittedBlend, list[str]]:
        """Return the blend without its files, its stored fit, and the names of the sources that the fit needs."""
        assert snapshot.fit is not None
        registry = self._resolve_recipe(snapshot, sides=())
        fit = _decode_fit(snapshot.fit, registry)
        names = [source.name for source in registry.blend.sources]
        if not snapshot.fit.get(READS_ALL_SOURCES_KEY):
            used_names = find_used_sources(registry.blend, fit, registry.segments)
            names = [name for name in names if name in used_names]
        return registry.blend, fit, names

    def _resolve_recipe(self, snapshot: Snapshot, sides: Collection[SideName]) -> ResolvedRegistry:
        recipe = snapshot.recipe if "oof" in sides else drop_training_keys(snapshot).recipe
        recipe = map_recipe_paths(recipe, lambda path: str(make_absolute_path(path, self.base)))
        recipe = {key: value for key, value in recipe.items() if key not in ("plugins", "root", "variants")}
        registry = resolve_registry(recipe, self.plugins, sides, Path.cwd(), self.skip_checks)
        if snapshot.weights:
            return replace(registry, blend=set_leaderboard_weights(registry.blend, snapshot.weights))
        return registry

    def _load_registry(self, snapshot: Snapshot, sides: Collection[SideName]) -> ResolvedRegistry:
        registry = self._resolve_recipe(snapshot, sides)
        externals = {}
        with collect_notes() as notes:
            for request in registry.source_requests:
                with registry.record_fetch_error(request):
                    if not request.is_blend:
                        externals[request] = self.remote.resolve_source(request)
                    elif request.name in snapshot.parts:
                        externals[request] = self.build_source(snapshot.parts[request.name], request)
                    else:
                        raise KensembleError("the record of that blend is missing")
        return registry.attach_external_sources(externals, notes.format_lines())


def check_run_inputs(run: RunRecord, base: Path, current: Snapshot | None = None) -> None:
    """Raise `KensembleError` if an input of `run` is missing or has changed."""
    changes = find_changed_inputs(run.snapshot, base, current)
    if changes:
        raise KensembleError(f"since run {run.id}, {'; '.join(changes)}")


def find_changed_inputs(recorded: Snapshot, base: Path, current: Snapshot | None = None) -> list[str]:
    """Describe each input of `recorded` that is missing or has changed.

    The digest of a large or downloaded source is of the values that were read, so it can be compared only with
    `current`, the snapshot of a rebuild.
    """
    current_digests = current.collect_input_digests() if current else {}
    changes = []
    for name, digest in recorded.collect_input_digests().items():
        path = make_absolute_path(name, base)
        current_digest = current_digests.get(name, digest)
        if name.startswith(_REMOTE_INPUT_PREFIX):
            if current_digest != digest:
                source_name = name.removeprefix(_REMOTE_INPUT_PREFIX).rsplit("/", 2)[0]
                changes.append(f"source '{source_name}' has changed")
        elif not path.is_file():
            changes.append(f"{format_path(path)} is missing")
        elif digest != (current_digest if digest.startswith("values:") else _compute_digest(path)):
            changes.append(f"{format_path(path)} has changed")
    return changes


def find_changed_plugins(recorded: Snapshot, current: Mapping[str, str] | None) -> list[str]:
    """Describe each plugin of `recorded` whose digest `current` lacks; None, for a failed load, lacks all."""
    plugins = recorded.collect_plugin_digests()
    if current is None:
        return [f"it was made with the plugin {name}; name any that it needs with --plugins" for name in plugins]
    return [
        f"the plugin {name} has changed, or is not loaded"
        for name, digest in plugins.items()
        if digest not in current.values()
    ]


def _compute_digest(path: Path) -> str:
    try:
        return compute_file_digest(path)
    except OSError as error:
        raise KensembleError(f"{format_path(path)}: {error.strerror}") from None
