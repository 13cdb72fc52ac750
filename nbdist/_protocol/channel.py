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
    socket.linger = 0  # Closing it does not wait for unsent messages.
    socket.sndhwm = socket.rcvhwm = 0  # Its queues have no limit, at which it would block or drop messages.
    return socket


def drain(source: Any) -> list[list[bytes]]:
    """Receive the messages that are waiting, up to a limit, so that a flood cannot keep the caller here."""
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
        self._link = link
        self._lock = threading.RLock()  # A cell that runs in a pause may ask too.
        self._numbers = count(1)

    def ask(self, question: Request[R], serve: Callable[[Any], object] | None = None) -> R:
        """Wait for the notebook's answer. `serve` answers the notebook's own requests meanwhile."""

        def answer(number: int, request: Request[Any]) -> None:
            if serve is not None:
                self._link.send(number, serve(request))

        return self.wait_for(question, answer)

    def wait_for(self, question: Request[R], answer: Callable[[int, Request[Any]], None]) -> R:
        """Like `ask`, where `answer` gets each request with its number, and sends the reply itself."""
        with self._lock:
            asked = next(self._numbers)
            self._link.send(asked, question)
            while True:
                number, message = self._link.receive()
                if isinstance(message, Request):
                    answer(number, message)
                elif number == asked:  # Any other answers an earlier question, which was interrupted.
                    return cast(R, message)
