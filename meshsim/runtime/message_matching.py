"""Matching messages. Of those that a receive could take, it takes the first that was sent.

A send that waits is filed under every address by which it can be asked for, so nothing is searched.
"""

from meshsim.runtime import diagnosis
from meshsim.runtime.buffers import copy_of, fits, leaves
from meshsim.runtime.groups import Address
from meshsim.runtime.ranks import Call
from meshsim.runtime.traffic import Traffic
from meshsim.support.memory import raw_bytes

__tracebackhide__ = True

RAW_RECEIVE = "raw recv"


def offer(send: Call) -> None:
    waiting = send.group.receives
    addresses = _addresses(send)
    if oldest := [next(iter(waiting[each].items())) for each in addresses if each in waiting]:
        receive, _ = min(oldest, key=lambda pair: pair[1])
        withdraw(receive)
        _transfer(send, receive)
    else:
        for address in addresses:
            send.group.sends[address][send] = 0


def ask(receive: Call) -> None:
    group = receive.group
    (address,) = _addresses(receive)
    if address in group.sends:
        withdraw(send := next(iter(group.sends[address])))
        _transfer(send, receive)
    else:
        group.receives_made += 1
        group.receives[address][receive] = group.receives_made


def withdraw(call: Call) -> None:
    """Take a send or a receive that waits out of its queues."""
    is_send = call.signature.operation == "send"
    queues = call.group.sends if is_send else call.group.receives
    for address in _addresses(call):
        queues[address].pop(call, None)
        if not queues[address]:
            del queues[address]


def _addresses(call: Call) -> list[Address]:
    if call.signature.operation == "send":
        return [(call.peer, src, tag) for src in (call.position, None) for tag in (call.tag, None)]
    return [(call.position, call.peer, call.tag)]


def _transfer(send: Call, receive: Call) -> None:
    if len({send.signature.label, receive.signature.label} - {None}) > 1:
        raise diagnosis.mislabelled(send, receive)
    data = copy_of(send.data)
    for room in leaves(receive.out):
        if receive.signature.operation == RAW_RECEIVE and data.nbytes == room.nbytes:
            data = raw_bytes(data).view(room.dtype).reshape(room.shape)
        if not fits(data, room):
            raise diagnosis.misfit(send, data, receive, room)
    ends = send.position, receive.position
    traffic = Traffic(send.signature, send.group, send.site, data.nbytes, ends)
    receive.peer = send.position
    receive.tag = send.tag
    send.complete(None, traffic)
    receive.complete(data, traffic)
