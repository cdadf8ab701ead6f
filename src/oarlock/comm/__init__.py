"""Ranks, groups and collectives: through shared memory on one host, and through Gloo or NCCL beyond it."""

from oarlock.comm.group import Group
from oarlock.comm.recording import note_fallback, record, unrecorded
from oarlock.comm.work import Work
from oarlock.comm.world import checking, group_of, init, rank, set_checking, world_size

__all__ = [
    "Group",
    "Work",
    "checking",
    "group_of",
    "init",
    "note_fallback",
    "rank",
    "record",
    "set_checking",
    "unrecorded",
    "world_size",
]
