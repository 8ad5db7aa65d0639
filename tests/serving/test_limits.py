"""What is in flight is bounded, and connections that stall are closed."""

import asyncio
import io
import re
import select
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from threading import Event
from types import SimpleNamespace

import httpx
import pytest
from PIL import Image
from running_server import post, serving

from packlight import load_pack
from packlight.inference.answers import Asking
from packlight.serving import intake
from packlight.serving.access import Access
from packlight.serving.batching import MAX_BATCH, Batcher, Job
from packlight.serving.server import build_app

HOST = b" HTTP/1.1\r\nhost: localhost\r\n"
UPLOAD = b"POST /predict" + HOST + b"content-type: multipart/form-data; boundary=b\r\n"
PART = b'--b\r\nContent-Disposition: form-data; name="image"; filename="a"\r\n\r\n'


def png(mode, side):
    Image.new(mode, (side, side), "red").save(file := io.BytesIO(), "PNG", compress_level=1)
    return file.getvalue()


def until_closed(server, start, drip=b""):
    """What the server sends before it closes a connection that sends `start`, and then `drip` for ever."""
    answer = b""
    with server.connect() as connection, suppress(ConnectionError):
        connection.sendall(start)
        for _ in range(1200):
            if not select.select([connection], [], [], 0.05)[0]:
                connection.sendall(drip)
            elif more := connection.recv(1 << 16):
                answer += more
            else:
                break
        else:
            pytest.fail(f"the connection stayed open after {start!r}")
    return answer


def test_connections_that_stall_are_closed(pack, photo, tmp_path):
    health, long = b"GET /health" + HOST, b"content-length: 99999\r\n\r\n"
    cases = [
        (b"", b"", b""),
        (health + b"x: ", b"x", b""),
        (health + b"\r\n" + health + b"x: ", b"x", b"200"),
        (health + long, b"x", b"200"),
        (b"POST /predict" + HOST + long, b"x", b"415"),
        (UPLOAD + long + PART, b"", b"408"),  # This one outlives the deadline for headers.
        (UPLOAD + long + PART, b"x", b"408"),
        (UPLOAD + b"content-length: 9999999\r\n\r\n" + PART + bytes(2 * intake.SMALL_BYTES), b"", b"408"),
    ]
    quick = {"serving.connections.HEADER_SECONDS": 1, "serving.intake.UPLOAD_SECONDS": 1.5}
    with serving(pack, tmp_path, patches=quick) as server, ThreadPoolExecutor(len(cases)) as pool:
        answers = pool.map(lambda case: until_closed(server, *case[:2]), cases)
        assert [answer[9:12] for answer in answers] == [status for *_, status in cases]
        with server.client() as client:
            assert post(client, photo).json()["label"] == "red"
    assert "Traceback" not in server.log


def test_headers_have_a_limit(server):
    assert b"200 OK" not in until_closed(server, b"GET /health" + HOST + b"x: " + b"x" * 10**7 + b"\r\n\r\n")


def test_a_tiny_file_that_would_take_gigabytes_to_decode_is_refused(server):
    # Pillow writes these 38 bytes for 10,000 x 10,000 pixels of one colour.
    webp = bytes.fromhex("524946461e000000574542505650384c110000002f0fe7c3190750852257a1808188e87f0000")
    with server.client() as client:
        answer = post(client, webp)
    assert (answer.status_code, "limit for WEBP" in answer.json()["detail"]) == (413, True)


def in_process(predictor):
    app = build_app(SimpleNamespace(predictor=predictor), Access("::1", None, False, []), Batcher(Asking(1)))
    return httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost")


def test_large_uploads_take_turns_and_small_ones_pass_them(pack, photo):
    async def body():
        yield PART + photo + bytes(intake.SMALL_BYTES)
        await read_on.put(None)
        await go_on.wait()
        yield b"\r\n--b--\r\n"

    async def upload():
        async with in_process(load_pack(pack, allow_import=True).predictor()) as client:
            kind = {"content-type": "multipart/form-data; boundary=b"}
            large = asyncio.gather(
                *(client.post("/predict", content=body(), headers=kind) for _ in range(turns + 3))
            )
            for _ in range(turns):
                await read_on.get()
            small = await post(client, photo)
            assert read_on.empty()
            go_on.set()
            return [small, *await large]

    read_on, go_on, turns = asyncio.Queue(), asyncio.Event(), intake.MAX_LARGE_UPLOADS
    assert {answer.json()["label"] for answer in asyncio.run(upload())} == {"red"}


def test_large_images_are_decoded_one_at_a_time_and_small_ones_pass_them(pack, photo, monkeypatch):
    def views(item, task):
        if Image.open(io.BytesIO(item)).width ** 2 > intake.SMALL_PIXELS:
            decoding.append(item)
            assert go_on.wait(60)
        return real(item, task)

    async def upload():
        async with in_process(predictor) as client:
            large = asyncio.gather(*(post(client, png("RGBA", 11)) for _ in range(3)))
            while not decoding:
                await asyncio.sleep(0.01)
            small, at_once = await post(client, photo), len(decoding)
            go_on.set()
            assert at_once == 1
            return [small, *await large]

    predictor, decoding, go_on = load_pack(pack, allow_import=True).predictor(), [], Event()
    real, predictor.answerer.views = predictor.answerer.views, views
    monkeypatch.setattr(intake, "SMALL_PIXELS", 100)
    assert {answer.status_code for answer in asyncio.run(upload())} == {200}


def test_waiting_jobs_form_batches_and_a_failure_ends_with_its_batch():
    class Echo:
        def answers(self, images, *_):
            sizes.append(len(images))
            started.set()
            assert go_on.wait(60)
            if images == [0]:
                raise MemoryError
            return images

    async def ask():
        first = asyncio.create_task(batcher.answer(Job(echo, 0, None)))
        await asyncio.to_thread(started.wait)
        rest = [asyncio.create_task(batcher.answer(Job(echo, number, None))) for number in range(1, 41)]
        await asyncio.sleep(0)
        go_on.set()
        return await asyncio.gather(first, *rest, return_exceptions=True)

    echo, batcher, sizes, started, go_on = Echo(), Batcher(Asking(1)), [], Event(), Event()
    echo.answerer, echo.targets, batcher.monitor.count_batch = echo, {}, lambda *_: None
    failure, *answers = asyncio.run(ask())
    assert (type(failure), answers, sizes) == (MemoryError, [*range(1, 41)], [1, MAX_BATCH, 40 - MAX_BATCH])


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_three_uploads_of_100_megapixels_stay_under_2_gb(pack, tmp_path):
    image = png("RGBA", 10_000)
    with serving(pack, tmp_path) as server, server.client() as client, ThreadPoolExecutor(3) as pool:
        assert set(pool.map(lambda _: post(client, image).status_code, range(3))) == {200}
        status = Path(f"/proc/{server.process.pid}/status").read_text()
    assert 1024 * int(re.search(r"VmHWM:\s*(\d+) kB", status)[1]) < 2e9
