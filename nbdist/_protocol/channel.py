"""Numbered messages over ZeroMQ. A reply carries the number of its request."""

import pickle
import threading
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from typing import Any, NamedTuple, cast

import zmq

from .messages import R, Request


class Peer(NamedTuple):
    rank: int
    life: int
    role: str

    def identity(self) -> bytes:
        return f"{self.rank} {self.life} {self.role}".encode()


def new_socket(context: zmq.Context[Any], kind: int) -> Any:
    socket = context.socket(kind)
    socket.linger = socket.sndhwm = socket.rcvhwm = 0
    return socket


def drain(source: Any) -> list[list[bytes]]:
    """At most so many that a flood cannot keep the caller here."""
    messages: list[list[bytes]] = []
    with suppress(zmq.Again):
        while len(messages) < 256:
            messages.append(source.recv_multipart(zmq.NOBLOCK))
    return messages


class Hub:
    """The end that a machine's ranks connect to. One thread uses it."""

    def __init__(self, address: str) -> None:
        self._context: zmq.Context[Any] = zmq.Context()
        self.socket = new_socket(self._context, zmq.ROUTER)
        self.socket.backlog = 1024
        self.socket.bind(address)

    def send(self, peer: Peer, number: int, message: object) -> None:
        self.socket.send(peer.identity(), zmq.SNDMORE)
        self.socket.send(pickle.dumps((number, message), 5))

    def receive(self) -> list[tuple[Peer, int, Any]]:
        arrived = []
        for sender, frame in drain(self.socket):
            rank, life, role = sender.decode().split()
            number, message = pickle.loads(frame)
            arrived.append((Peer(int(rank), int(life), role), number, message))
        return arrived

    def close(self) -> None:
        self._context.destroy()


class Link:
    """A rank's end. One thread at a time uses it."""

    def __init__(self, context: zmq.Context[Any], address: str, peer: Peer) -> None:
        self._socket = new_socket(context, zmq.DEALER)
        self._socket.identity = peer.identity()
        self._socket.connect(address)

    def send(self, number: int, message: object) -> None:
        self._socket.send(pickle.dumps((number, message), 5))

    def poll(self, seconds: float) -> bool:
        return bool(self._socket.poll(1000 * seconds))

    def receive(self) -> tuple[int, Any]:
        number, message = pickle.loads(self._socket.recv())
        return number, message


class Caller:
    """Lets the user's code ask the notebook something, while the main socket is otherwise unused."""

    def __init__(self, link: Link) -> None:
        self._link, self._lock, self._numbers = link, threading.Lock(), count(1)

    def ask(self, question: Request[R], serve: Callable[[Any], object] | None = None) -> R:
        """`serve` answers the notebook's requests meanwhile."""
        with self._lock:
            self._link.send(number := next(self._numbers), question)
            while (reply := self._link.receive())[0] != number or isinstance(reply[1], Request):
                if serve is not None and isinstance(reply[1], Request):  # or it answers an interrupted question
                    self._link.send(reply[0], serve(reply[1]))
        return cast(R, reply[1])
