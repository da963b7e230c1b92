"""Finds the namespace of a server's files, records what went into it, and explains a cold start."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from vllm import envs

from strata_vllm import logger
from strata_vllm.storage import manifest
from strata_vllm.storage.folder import stored_namespaces
from strata_vllm.storage.manifest import Manifest
from strata_vllm.vllm_compat.identity import migration
from strata_vllm.vllm_compat.identity.rank import Rank
from strata_vllm.vllm_compat.identity.values import Unidentified, digest


def open_namespace(rank: Rank, paths: Sequence[str], world: Any) -> str:
    """Every rank of vLLM's `world` group must call this. If one is `Unidentified`, all are."""
    if envs.VLLM_ELASTIC_EP_SCALE_UP_LAUNCH:
        raise Unidentified("an engine that joins a running server gets its weights later")
    roots, factors = [Path(path) for path in paths], _agreed_factors(rank, world)
    identity, manifests = digest(factors), manifest.read_all(roots)
    known = manifests[identity].namespaces if identity in manifests else []
    # Ranks on other machines may see other folders.
    namespaces: list[str]
    namespaces = next((n for n in _gather(world, known) if len(n) == world.world_size), [])
    stored = stored_namespaces(roots, until=namespaces)
    if not namespaces:
        adopted = _gather(world, migration.adopt(rank, factors, stored - {identity}, manifests))
        namespaces = adopted if all(adopted) else [identity] * world.world_size
    own = Manifest(str(rank.vllm_config.model_config.model), namespaces, factors)
    is_cold = stored.isdisjoint(namespaces)
    if is_cold and world.rank_in_group == 0:
        _explain(own, [m for m in manifests.values() if not stored.isdisjoint(m.namespaces)])
    for root in roots:
        try:
            if is_cold:
                manifest.prune(root, stored)
            manifest.write(root, identity, own)
        except OSError as error:  # a read-only folder can still be served
            logger.warning("Strata cannot write its manifest in %s: %s", root, error.strerror)
    return namespaces[world.rank_in_group]


def _agreed_factors(rank: Rank, world: Any) -> dict[str, str]:
    """Combines all ranks' factors, since one rank's KV also depends on the others' weights."""
    own: dict[str, str] | Unidentified
    try:
        own = rank.factors()
    except Unidentified as reason:
        own = reason
    ranks = _gather(world, own)
    if failure := next((each for each in ranks if isinstance(each, Unidentified)), None):
        raise failure
    by_name = {name: [each.get(name) for each in ranks] for name in sorted(set().union(*ranks))}
    return {name: v[0] if len(set(v)) == 1 else digest(v) for name, v in by_name.items()}


def _gather(world: Any, value: Any) -> list[Any]:
    # Elastic expert parallelism has a group of its own kind, and both kinds can broadcast.
    return [world.broadcast_object(value, source) for source in range(world.world_size)]


def _explain(own: Manifest, others: list[Manifest]) -> None:
    if related := [other for other in others if own.is_same_model(other)]:
        nearest = min(related, key=lambda other: len(own.differences(other)))
        logger.warning(
            "Strata: the disk is cold, since it holds this model only under other namespaces. %s",
            own.contrast(nearest),
        )
