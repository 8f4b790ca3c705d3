"""A relay on loopback that delays every byte, as a distant network does."""

import asyncio
import time
from contextlib import contextmanager, suppress
from threading import Thread

HOST = "127.0.0.1"


async def _carry(reader, writer, seconds):
    """Each piece leaves this long after it came, so that the delay does not limit the rate."""
    pieces = asyncio.Queue()

    async def read():
        with suppress(OSError):
            while piece := await reader.read(2**16):
                pieces.put_nowait((time.monotonic() + seconds, piece))
        pieces.put_nowait(None)

    reading = asyncio.create_task(read())
    try:
        while waiting := await pieces.get():
            await asyncio.sleep(waiting[0] - time.monotonic())
            writer.write(waiting[1])
    finally:
        reading.cancel()
        writer.close()


@contextmanager
def delaying(port, seconds):
    """Yield a port that leads to this one, with this delay in each direction."""

    async def relay(reader, writer):
        try:
            far_reader, far_writer = await asyncio.open_connection(HOST, port)
        except OSError:
            writer.close()
            return
        with suppress(asyncio.CancelledError):
            await asyncio.gather(
                _carry(reader, far_writer, seconds), _carry(far_reader, writer, seconds)
            )

    with asyncio.Runner() as runner:
        server, done = runner.run(asyncio.start_server(relay, HOST, 0)), asyncio.Event()
        (thread := Thread(target=runner.get_loop().run_until_complete, args=[done.wait()])).start()
        try:
            yield server.sockets[0].getsockname()[1]
        finally:
            runner.get_loop().call_soon_threadsafe(done.set)
            thread.join()
            server.close()
