"""Makes the process groups and meshes that a rank creates virtual."""

from __future__ import annotations

import functools
import urllib.parse
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import torch.distributed as dist

from .._faults import nested_job, unsupported
from .group_names import register
from .identity import Identity
from .names import c10d


def rendezvous(
    identity: Identity, original: Any, url: str, rank: int = -1, world_size: int = -1, **kwargs: Any
) -> Iterator[Any]:
    """What ``init_process_group`` meets through. Its rank and world size must be the virtual ones."""
    _check_identity(identity, *_in_url(url))
    _check_identity(identity, rank, world_size)
    yield identity.store, identity.rank, identity.world_size


def direct_rendezvous(
    identity: Identity, original: Any, url: str, rank: int, world_size: int | None, **kwargs: Any
) -> Iterator[Any]:
    """A program's own call. With another rank or size it meets processes outside the job, and stays real."""
    own = identity.rank, identity.world_size
    if all(
        given in (-1, None, mine)
        for given, mine in zip((rank, world_size, *_in_url(url)), own * 2, strict=True)
    ):
        return rendezvous(identity, original, url)
    return original(url, rank, world_size, **kwargs)


@functools.lru_cache(1)  # ranks give the same one
def _in_url(url: str) -> tuple[int, int]:
    query = dict(urllib.parse.parse_qsl(urllib.parse.urlparse(url).query))
    return int(query.get("rank", -1)), int(query.get("world_size", -1))


def _check_identity(identity: Identity, rank: int | None, world_size: int) -> None:
    if identity.is_forked():
        raise nested_job("init_process_group in a forked process", "Call the workers' function in its place")
    for name, given, own in (("rank", rank, identity.rank), ("world_size", world_size, identity.world_size)):
        if given not in (-1, own):
            raise ValueError(
                f"init_process_group got {name}={given} on virtual rank {identity.rank} of "
                f"{identity.world_size}, expected {own}. For a group of fewer ranks, use new_group"
            )


def no_store_barrier(identity: Identity, original: Any) -> int:
    # With TORCH_DIST_INIT_BARRIER=1 torch would wait on the store, without handing over.
    return 0


def refuse_to_split(identity: Identity, original: Any, *args: Any, **kwargs: Any) -> NoReturn:
    raise unsupported("split_group; use new_group")


def create_group(
    identity: Identity,
    original: Any,
    group_size: int,
    group_rank: int | None,
    global_ranks_in_group: Sequence[int],
    backend: str,
    store: dist.Store,
    group_name: str,
    *,
    pg_tag: str | None = None,
    group_desc: str | None = None,
    **native_options: Any,
) -> tuple[Any, dist.Store | None]:
    """Create a virtual group, and enter it in torch's tables under the backend name that was asked for."""
    world = c10d._world
    if not dist.is_initialized():  # given a store, ``init_process_group`` skips the rendezvous
        _check_identity(identity, group_rank, group_size)
    members = tuple(global_ranks_in_group) or range(identity.world_size)
    if identity.rank not in members:
        return dist.GroupMember.NON_GROUP_MEMBER, None
    tag = f"user:{pg_tag}" if pg_tag else f"ptd:{group_name}"
    for existing in world.tags_to_pg.get(tag, ()):
        if tuple(world.pg_group_ranks[existing]) == members:
            return existing, world.pg_map[existing][1]

    group = identity.make_group(group_name, members)
    group.setGroupDesc(group_desc or "undefined")
    group_store = dist.PrefixStore(f"{group_name}/", store)
    world.pg_map[group] = backend, group_store
    world.pg_names[group] = group_name
    world.pg_backend_config[group] = backend if ":" in backend else f"cpu:{backend},cuda:{backend}"
    world.pg_to_tag[group] = tag
    for key in [tag] if pg_tag else [tag, ""]:
        world.tags_to_pg.setdefault(key, []).append(group)
    register(group_name, group)
    identity.group_names.add(group_name)
    return group, group_store


def init_mesh(identity: Identity, original: Any, mesh: Any, *args: Any, **kwargs: Any) -> None:
    # Meshes of different ranks compare equal otherwise, and DTensor's caches serve one rank another's sizes.
    original(mesh, *args, **kwargs)
    mesh._thread_id, mesh._hash = identity.serial, None


def portable_mesh_state(identity: Identity, original: Any, mesh: Any) -> Any:
    # As a real process would save it, so that one can load it.
    return original(mesh) | {"_thread_id": None, "_hash": None}
