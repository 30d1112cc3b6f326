"""Find the normalizers that need an inverse, and the steps after the combiner that already are one."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from kensemble.pipeline.scale.evidence import LabelEvidence
from kensemble.pipeline.scale.steps import LABEL_SCALES, Steps, format_steps, get_scale, has_relative_scale, try_steps
from kensemble.plugin.manager import PluginCatalog
from kensemble.plugin.step import BUILTIN_PROVIDER, Step
from kensemble.plugin.traits import Scale
from kensemble.registry.resolved import ResolvedSource
from kensemble.registry.steps import parse_step

_INVERTIBLE_SCALES = (Scale.LOG, Scale.LOGIT, Scale.POWER)
_PROBES = (np.geomspace(2, 1e6, 64), np.linspace(0.02, 0.98, 64))  # the first that the normalizers accept is used
_MIN_RECOVERED_FRACTION = 0.15  # a part of the range is enough, since a user's inverse may also clip or round


@dataclass(frozen=True)
class Normalization:
    """The normalizers of one segment. A chain is one source's `normalize`, without the steps that keep the scale."""

    sources: Sequence[ResolvedSource]
    catalog: PluginCatalog
    evidence: LabelEvidence

    @cached_property
    def chains(self) -> list[Steps]:
        """The distinct chains that are not empty."""
        return _deduplicate_chains(
            tuple(step for step in source.normalize if get_scale(step) != Scale.UNCHANGED) for source in self.sources
        )

    @property
    def steps(self) -> list[Step]:
        """The steps of all chains."""
        return [step for chain in self.chains for step in chain]

    @cached_property
    def chains_to_invert(self) -> list[Steps]:
        """The distinct chain suffixes that take the sources out of label units."""
        return _deduplicate_chains(chain[self._find_suffix_start(chain) :] for chain in self.chains)

    def get_declared_inverse(self, steps: Sequence[Step]) -> Steps | None:
        """Return the post-processors that undo `steps`, or None if one of them declares no `inverse`."""
        inverse = []
        for step in reversed(steps):
            declared = step.traits.inverse
            if callable(declared):
                defaults = {name: option.default for name, option in step.plugin.options.items()}
                declared = declared(defaults | dict(step.options))
            if declared is None:
                return None
            catalog = self.catalog
            if step.plugin.provider == BUILTIN_PROVIDER:  # a user's plugin may have taken the inverse's name
                catalog = replace(catalog, plugins=catalog.builtins)
            inverse.append(parse_step(declared, "postprocessor", catalog))
        return tuple(inverse)

    def find_inverses(self, steps: Sequence[Step]) -> list[list[int]]:
        """Return each inverse among `steps` as a list of indices. Every one after the first is a repetition."""
        candidates = [index for index, step in enumerate(steps) if _may_change_units(step)]
        inverses = []
        remaining = candidates
        while remaining:
            length = self._find_inverse_length([steps[index] for index in remaining])
            if length:
                inverses.append(remaining[:length])
            remaining = remaining[max(length, 1) :]
        if inverses:
            return inverses
        # No normalizer is undone, but the source files themselves may be in other units than the labels.
        indices: list[int] = []
        for index in candidates:
            if self.evidence.restores_label_units(steps[index], [steps[earlier] for earlier in indices]):
                indices.append(index)
        return [indices] if indices else []

    def _find_inverse_length(self, steps: Sequence[Step]) -> int:
        """Return the length of the shortest prefix of `steps` that undoes a chain, or 0 if there is none."""
        chains = self.chains_to_invert or self.chains
        for length in range(1, len(steps) + 1):
            prefix = steps[:length]
            undoes_chain = any(_undoes_chain(prefix, chain) for chain in chains)
            # If the labels are on the normalized scale, the prefix leads away from them.
            if undoes_chain and not self.evidence.is_closer_to_labels((), baseline=prefix):
                return length
        return 0

    def _find_suffix_start(self, chain: Steps) -> int:
        """Return the index of the step from which `chain` is out of label units; `len(chain)` if it ends in them.

        Without evidence from labels, that is the first step that declares a log, logit or power scale. A step such
        as `scale` or `sigmoid` usually converts a source to label units, so it needs that evidence.
        """
        start = len(chain)
        for index, step in enumerate(chain):
            if get_scale(step) in LABEL_SCALES:
                start = len(chain)
            elif get_scale(step) in _INVERTIBLE_SCALES:
                start = min(start, index)
        best_inverse = self.get_declared_inverse(chain[start:])
        if best_inverse is None:
            return start
        for index in range(len(chain), -1, -1):
            inverse = self.get_declared_inverse(chain[index:])
            if inverse is not None and self.evidence.is_closer_to_labels(inverse, baseline=best_inverse):
                start = index
                best_inverse = inverse
        return start


def _deduplicate_chains(chains: Iterable[Steps]) -> list[Steps]:
    return list({format_steps(chain): chain for chain in chains if chain}.values())


def _may_change_units(step: Step) -> bool:
    """Return whether `step` can be part of an inverse."""
    return not (
        step.is_learned or step.traits.decides or get_scale(step) == Scale.UNCHANGED or has_relative_scale(step)
    )


def _undoes_chain(steps: Sequence[Step], chain: Steps) -> bool:
    """Return whether `steps` recover probe values that were passed through the normalizers in `chain`."""
    if any(map(has_relative_scale, chain)):
        return False
    if get_scale(chain[-1]) == Scale.LOGIT and [get_scale(step) for step in steps] == [Scale.PROBABILITY]:
        return True  # also softmax, which needs several columns
    for probe in _PROBES:
        normalized = try_steps(chain, probe)
        if normalized is None:
            continue
        recovered = try_steps(steps, normalized)
        if recovered is None:
            return False
        is_recovered = np.abs(recovered - probe) + 1e-9 < 0.1 * np.abs(normalized - probe)
        return bool(is_recovered.mean() > _MIN_RECOVERED_FRACTION)
    return False
