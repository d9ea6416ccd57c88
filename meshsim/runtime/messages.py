"""Matching messages. Of those that a receive could take, it takes the first that was sent."""

from meshsim.runtime import diagnosis
from meshsim.runtime.buffers import copy_of, fits, leaves
from meshsim.runtime.ranks import Call
from meshsim.runtime.traffic import Traffic
from meshsim.support.memory import raw_bytes

__tracebackhide__ = True

RAW_RECEIVE = "raw recv"


def offer(send: Call) -> None:
    assert send.peer is not None
    receives = send.group.receives[send.peer]
    if receive := next((each for each in receives if _takes(each, send)), None):
        receives.remove(receive)
        _transfer(send, receive)
    else:
        send.group.sends[send.peer].append(send)


def ask(receive: Call) -> None:
    sends = receive.group.sends[receive.position]
    if send := next((each for each in sends if _takes(receive, each)), None):
        sends.remove(send)
        _transfer(send, receive)
    else:
        receive.group.receives[receive.position].append(receive)


def _takes(receive: Call, send: Call) -> bool:
    return receive.peer in (None, send.position) and receive.tag in (None, send.tag)


def _transfer(send: Call, receive: Call) -> None:
    if len({send.terms.label, receive.terms.label} - {None}) > 1:
        raise diagnosis.mislabelled(send, receive)
    data = copy_of(send.data)
    for room in leaves(receive.out):
        if receive.terms.operation == RAW_RECEIVE and data.nbytes == room.nbytes:
            data = raw_bytes(data).view(room.dtype).reshape(room.shape)
        if not fits(data, room):
            raise diagnosis.misfit(send, data, receive, room)
    ends = send.position, receive.position
    traffic = Traffic(send.terms, send.group, send.site, data.nbytes, ends)
    receive.peer, receive.tag = send.position, send.tag
    send.complete(None, traffic)
    receive.complete(data, traffic)
