"""Turns what a caller passes as a group into a process group, or None if there is nobody to talk to."""

import torch.distributed as dist
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

Group = ProcessGroup | DeviceMesh


def optional(group: Group | None, name: str = "group") -> ProcessGroup | None:
    """Resolves a group where None means "not split"."""
    if group is None:
        return None
    if isinstance(group, DeviceMesh):
        if group.ndim != 1:
            raise ValueError(f"{name} is a {group.ndim}-D DeviceMesh; expected a 1-D one, such as mesh['tp']")
        if group.get_coordinate() is None:
            raise ValueError(f"{name} does not contain this rank")
        group = group.get_group()
    elif not isinstance(group, ProcessGroup):
        if isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER:
            raise ValueError(f"{name} does not contain this rank")
        raise TypeError(f"{name} is {type(group).__name__}; expected a ProcessGroup or a 1-D DeviceMesh")
    return group if group.size() > 1 else None


def required(group: Group | None) -> ProcessGroup | None:
    """Resolves a group that has no default. Torch reads None as the world, so a guess could be wrong."""
    if group is None and dist.is_initialized() and dist.get_world_size() > 1:
        raise ValueError("group is None; pass a group, such as torch.distributed.group.WORLD for all ranks")
    return optional(group)


def size(group: ProcessGroup | None) -> int:
    return 1 if group is None else group.size()


def rank(group: ProcessGroup | None) -> int:
    return 0 if group is None else group.rank()
