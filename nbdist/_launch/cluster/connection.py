"""The two ends of the encrypted connection between the notebook and a worker.

Heartbeats are ZeroMQ's own. They come from its native thread, so no Python code can hold them up.
"""

import socket
import time
from contextlib import suppress
from typing import Any

import zmq
from zmq.utils import z85
from zmq.utils.monitor import recv_monitor_message

from ..._base.errors import BadOption
from ..._protocol.channel import drain, new_socket
from ..launcher import readable
from .join_file import JoinInfo

# Seconds without an answer, after which each end gives the other up. After a minute's stall, TCP retries at 102 s.
SILENCE = 110
_CONNECT_TIMEOUT = 20


class Disconnected(Exception):
    """The notebook cannot be reached, or no longer can."""


def _socket(context: zmq.Context[Any], kind: int) -> Any:
    made = new_socket(context, kind)
    made.heartbeat_ivl = 1000
    made.heartbeat_timeout = SILENCE * 1000
    made.handshake_ivl = 120_000
    return made


class Gateway:
    """The notebook's end. A peer that lacks the join file's keys fails the handshake, so none of its data gets here."""

    def __init__(self, host: str) -> None:
        if not zmq.has("curve"):
            raise BadOption("this pyzmq was built without CURVE, which a cluster needs; install its wheel")
        self._context: zmq.Context[Any] = zmq.Context()
        self._authenticator = new_socket(self._context, zmq.REP)
        self._authenticator.bind("inproc://zeromq.zap.01")
        self._socket = _socket(self._context, zmq.ROUTER)
        notebook_public, notebook_secret = zmq.curve_keypair()
        worker_public, worker_secret = zmq.curve_keypair()
        self._socket.curve_secretkey = notebook_secret
        self._socket.curve_server = True
        self._socket.router_mandatory = True  # Sending to a worker that is gone then fails, which is how we notice.
        self._socket.backlog = 1024
        try:
            port = self._socket.bind_to_random_port(f"tcp://{socket.gethostbyname(host)}")
        except (OSError, UnicodeError, zmq.ZMQError) as error:
            self.close()
            raise BadOption(
                f"cannot listen on {host}, which must be an IPv4 address of this machine: {error}"
            ) from None
        self.join_info = JoinInfo(
            host=host,
            port=port,
            notebook_key=notebook_public.decode(),
            public_key=worker_public.decode(),
            secret_key=worker_secret.decode(),
        )
        self.sources = [self._socket, self._authenticator]

    def receive(self) -> list[tuple[bytes, bytes]]:
        """Return the frames that have arrived, each with its sender."""
        self._answer_handshakes()
        return [(sender, frame) for sender, frame in drain(self._socket)]

    def _answer_handshakes(self) -> None:
        """Admit the peers that have the join file's key. ZeroMQ asks about each one, as its RFC 27 describes."""
        with suppress(zmq.Again):
            while True:
                version, request, _, _, _, mechanism, *keys = self._authenticator.recv_multipart(zmq.NOBLOCK)
                known = mechanism == b"CURVE" and keys == [z85.decode(self.join_info.public_key)]
                self._authenticator.send_multipart([version, request, b"200" if known else b"400", b"", b"", b""])

    def post(self, receiver: bytes, frame: bytes) -> bool:
        """Send a frame. Return False if the connection is gone."""
        try:
            self._socket.send_multipart([receiver, frame])
        except zmq.ZMQError as error:
            if error.errno not in (zmq.EHOSTUNREACH, zmq.EAGAIN):
                raise
            return False
        return True

    def close(self) -> None:
        self._context.destroy(linger=500)


class Uplink:
    """A worker's end. It never connects a second time, since frames may have been lost in between."""

    def __init__(self, join_info: JoinInfo) -> None:
        self._where = f"the notebook at {join_info.host}:{join_info.port}"
        self._context: zmq.Context[Any] = zmq.Context()
        self._socket = _socket(self._context, zmq.DEALER)
        self._socket.curve_serverkey = join_info.notebook_key.encode()
        self._socket.curve_publickey = join_info.public_key.encode()
        self._socket.curve_secretkey = join_info.secret_key.encode()
        events = zmq.EVENT_CONNECTED | zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED
        self._monitor = self._socket.get_monitor_socket(events)
        self.sources = [self._socket, self._monitor]
        try:
            self._connect(join_info)
        except BaseException:
            self.close()
            raise

    def _connect(self, join_info: JoinInfo) -> None:
        try:
            self._socket.connect(f"tcp://{socket.gethostbyname(join_info.host)}:{join_info.port}")
        except (OSError, UnicodeError) as error:
            raise Disconnected(f"cannot find {self._where}: {error}") from None
        began = time.monotonic()
        if not readable([self._monitor], _CONNECT_TIMEOUT):
            raise Disconnected(
                f"cannot reach {self._where} within {time.monotonic() - began:.0f} s. Is it still running? "
                "If it has another address on this network, give that to --host."
            )
        while (event := recv_monitor_message(self._monitor)["event"]) != zmq.EVENT_HANDSHAKE_SUCCEEDED:
            if event == zmq.EVENT_DISCONNECTED:
                raise Disconnected(f"{self._where} does not take this join file's key. Each start writes a new file.")

    def receive(self) -> list[bytes]:
        """Return the frames that have arrived. Raise Disconnected once a broken connection has none left."""
        broken = self._monitor.poll(0)
        frames = [frame for (frame,) in drain(self._socket)]
        if broken and not frames:
            raise Disconnected(f"{self._where} has vanished, or has not answered for {SILENCE} s")
        return frames

    def post(self, frame: bytes) -> None:
        with suppress(zmq.Again):
            self._socket.send(frame, zmq.NOBLOCK)

    def close(self) -> None:
        self._socket.disable_monitor()
        self._context.destroy(linger=500)
