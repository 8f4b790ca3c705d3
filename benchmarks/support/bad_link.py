"""A relay on loopback that can delay every byte or be cut, as a distant network can."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from threading import Thread

HOST = "127.0.0.1"


@dataclass
class BadLink:
    far_port: int
    delay: float = 0
    """In seconds, in each direction."""
    cut_until: float = 0
    """Until then, by the monotonic clock, each connection breaks at its next byte."""
    port: int = field(init=False)

    async def carry(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Pass each piece on a while after it came, so that the delay does not limit the rate."""
        pieces = asyncio.Queue[tuple[float, bytes] | None]()

        async def read() -> None:
            with suppress(OSError):
                while piece := await reader.read(2**16):
                    pieces.put_nowait((time.monotonic() + self.delay, piece))
            pieces.put_nowait(None)

        reading = asyncio.create_task(read())
        try:
            while (waiting := await pieces.get()) and time.monotonic() > self.cut_until:
                await asyncio.sleep(waiting[0] - time.monotonic())
                writer.write(waiting[1])
        finally:
            reading.cancel()
            writer.close()

    async def relay(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            far_reader, far_writer = await asyncio.open_connection(HOST, self.far_port)
        except OSError:
            writer.close()
            return
        with suppress(asyncio.CancelledError):
            await asyncio.gather(self.carry(reader, far_writer), self.carry(far_reader, writer))


@contextmanager
def bad_link(port: int, delay: float = 0) -> Iterator[BadLink]:
    """Give a link whose own port leads to this one."""
    link = BadLink(port, delay)
    with asyncio.Runner() as runner:
        server, done = runner.run(asyncio.start_server(link.relay, HOST, 0)), asyncio.Event()
        (thread := Thread(target=runner.get_loop().run_until_complete, args=[done.wait()])).start()
        link.port = server.sockets[0].getsockname()[1]
        try:
            yield link
        finally:
            runner.get_loop().call_soon_threadsafe(done.set)
            thread.join()
            server.close()
