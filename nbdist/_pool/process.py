"""What the notebook knows of one life of one rank."""

import time
from dataclasses import dataclass, field

from .._compat import torch_text
from .._launch.launcher import Exited, Wrote
from .._protocol import messages as m
from .._protocol import output

_TAIL = 4000  # characters of output kept for the report of a crash
_STACK_DUMP_LIMIT = 100_000


@dataclass
class RankProcess:
    """Only its pool changes it."""

    life: int
    readers: dict[str, output.Reader]
    pid: int = 0
    host: str = ""
    gpu: str | None = None
    connected: set[str] = field(default_factory=set)
    ended: dict[str, int] = field(default_factory=dict)  # the last cell that each pipe is through with
    held: dict[str, str] = field(default_factory=dict)  # text that waits for the rest of its line, by stream
    tail: str = ""
    stack_dump: str = ""
    killed: str | None = None  # why we killed it
    died: float | None = None
    code: int | None = None
    loss: str | None = None  # what happened, if it went with its node

    @classmethod
    def new(cls, boot: m.Boot, *, keeps_files: bool = False) -> "RankProcess":
        """See `output.Reader` for `keeps_files`."""
        return cls(
            boot.life, {stream: output.Reader(boot.marker, stream, keeps_files) for stream in ("stdout", "stderr")}
        )

    def greet(self, role: str, hello: m.Hello) -> None:
        self.pid = hello.pid
        self.host = hello.host
        self.gpu = hello.gpu
        self.connected.add(role)

    @property
    def ready(self) -> bool:
        return self.connected >= {m.MAIN, m.CONTROL}

    def has_shown_all(self, serial: int) -> bool:
        return all(self.ended.get(stream) == serial for stream in self.readers)

    def take(self, news: Wrote | Exited) -> list[output.Event]:
        """Take in what the launcher has seen of the process. Return what is new to show."""
        if isinstance(news, Exited):
            self.died = time.time()
            self.code = news.code
            self.loss = news.loss
            return []
        if news.stream not in self.readers:  # It is the third pipe, which faulthandler writes to.
            self.stack_dump = (self.stack_dump + news.data.decode(errors="replace"))[-_STACK_DUMP_LIMIT:]
            return []
        events: list[output.Event] = []
        for event in self.readers[news.stream].feed(news.data):
            if isinstance(event, output.End):
                self.ended[news.stream] = event.serial
            elif isinstance(event, output.Text):
                shown = self._take_text(event)
                if shown:
                    events.append(output.Text(event.stream, shown))
            else:
                events.append(event)
        return events

    def _take_text(self, event: output.Text) -> str:
        """Return the part that can be shown now, which is all but gloo's greeting and what may be the start of one."""
        held = self.held.get(event.stream, "")
        shown, self.held[event.stream] = torch_text.without_greeting(held + event.text)
        self.tail = (self.tail + shown[-_TAIL:])[-_TAIL:]
        return shown
