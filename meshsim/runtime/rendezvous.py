"""Communicators for ranks that meet by name, as Caffe2's "common worlds" do."""

import uuid
from collections.abc import MutableMapping
from typing import Any

from meshsim.errors import MismatchError, ShardingError, whole_number
from meshsim.runtime.communicator import Communicator, communicator_of
from meshsim.runtime.groups import Group, single
from meshsim.runtime.ranks import Call, current_rank
from meshsim.runtime.requests import perform
from meshsim.runtime.signatures import Signature

__tracebackhide__ = True

_MARK = "meshsim world "


def create_world(
    size: int, rank: int, store: MutableMapping[str, Any] | None = None, name: str = "world"
) -> Communicator:
    """Inside a program: wait until some ranks have met under a name, and give them a communicator.

    Args:
        size: How many ranks are to meet.
        rank: This one's place among them, from 0.
        store: A mapping in which the world is entered, as in Caffe2. Ranks meet only if they pass
            the same one. With None, the name alone decides.
        name: What tells this world from others that form at the same time.

    Returns:
        This rank's communicator in the new world.

    Raises:
        MismatchError: If ranks give different sizes, or two ask for one place.
        ShardingError: If the size or rank is out of range, or the store has something else under
            the name.
        MeshsimError: If no program is running.

    Example:
        >>> from meshsim import spmd
        >>> spmd(lambda comm: create_world(3, 2 - comm.rank).all_gather(comm.rank)[0].item(), 3)
        [2, 2, 2]
    """
    me = current_rank("create_world")
    size = whole_number(single(size), "the size of a world", ShardingError, 1, me.world.size)
    rank = whole_number(single(rank), "a rank of the world", ShardingError, 0, size - 1)
    if not isinstance(store, MutableMapping | None) or not isinstance(name, str):
        raise ShardingError("create_world takes a store that is a dict or None, and a str as name.")
    place = name if store is None else store.setdefault(name, f"{_MARK}{uuid.uuid4()}")
    if store is not None and not (isinstance(place, str) and place.startswith(_MARK)):
        raise ShardingError(
            f"the store already has something else under {name!r}. Pick another name."
        )

    def arrive(call: Call) -> None:
        present = me.world.forming_worlds.setdefault(place, {})
        for other in [present.get(rank), next(iter(present.values()), None)]:
            if other and (other.position == rank or other.signature != call.signature):
                raise _clash(other, call)
        present[rank] = call
        if len(present) == size:
            del me.world.forming_worlds[place]
            group = Group(me.world.mesh, [present[i].rank.number for i in range(size)], name)
            for i in range(size):
                present[i].complete(group)

    call = Call(
        me, me.world, rank, Signature(f"create_world({size}, name={name!r})"), me.begin_call()
    )
    joined: Group = perform(call, arrive, lambda call: call.result, asynchronous=False)
    return communicator_of(me, joined)


def _clash(*calls: Call) -> MismatchError:
    lines = [
        f"  rank {call.rank.number}: {call.signature.operation}, as its rank {call.position}\n"
        f"    at {call.site.quoted()}"
        for call in calls
    ]
    return MismatchError("\n".join(["a world needs one size, and each of its ranks once.", *lines]))
