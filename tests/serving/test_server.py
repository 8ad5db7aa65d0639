import json
import random
import re
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from statistics import fmean
from threading import Event

import httpx
import pytest
from colours import train
from prometheus_client.parser import text_string_to_metric_families
from running_server import post, serving, wait_for
from support import cli, random_pack, refusal

from packlight import load_pack
from packlight.cli import serving as command
from packlight.serving.intake import MAX_BYTES, MAX_IN_HAND


def roughly(value):
    """Scores differ in their last digits with the other images of a batch."""
    if isinstance(value, dict):
        return {key: roughly(own) for key, own in value.items()}
    if isinstance(value, list):
        return [roughly(own) for own in value]
    return pytest.approx(value, rel=1e-2, abs=1e-4) if isinstance(value, float) else value


def test_sixteen_clients_get_predicts_answers_while_the_pack_is_replaced(pack, images, tmp_path, capsys):
    newer = train(tmp_path / "newer", images, ["warm", "cool"], seed_everything=7) / "pack.safetensors"
    expected = {}
    for file in (pack, newer):
        for task in ("warm", "cool", None):
            capsys.readouterr()
            named = ["--task", task] if task else []
            assert (
                cli("predict", file, images / "warm/val", images / "cool/val", *named, "--allow-import") == 0
            )
            for line in map(json.loads, capsys.readouterr().out.splitlines()):
                expected[line.pop("path"), task, line["seal"]] = line
    asked, done, seals = sorted({key[:2] for key in expected}, key=str), Event(), []

    def ask_until_done(seed):
        chance = random.Random(seed)
        with server.client() as client:
            while not done.is_set():
                path, task = chance.choice(asked)
                image = (images / path).read_bytes()
                if chance.random() < 0.3:
                    bad, status = chance.choice([((image[:60], task), 400), ((image, "hot"), 404)])
                    assert post(client, *bad).status_code == status
                    continue
                line = post(client, image, task).raise_for_status().json()
                assert line == roughly(expected[path, task, line["seal"]])
                seals.append(line["seal"])

    def after_more_answers():
        count = len(seals)
        wait_for(lambda: len(seals) > count + 64 or any(client.done() for client in clients))
        return set(seals[-24:])

    old, new = ({task.seal for task in load_pack(file).contents.tasks} for file in (pack, newer))
    with serving(pack, tmp_path) as server, ThreadPoolExecutor(16) as pool:
        clients = [pool.submit(ask_until_done, seed) for seed in range(16)]
        try:
            after_more_answers()
            damaged = bytearray(newer.read_bytes())
            damaged[len(damaged) // 2] ^= 0xFF
            server.pack.write_bytes(damaged)
            wait_for(lambda: "Still serving the earlier pack" in server.log)
            after_more_answers()
            before = set(seals)
            newer.replace(server.pack)
            wait_for(lambda: "again, with 2 task(s)" in server.log)
            after = after_more_answers()
        finally:
            done.set()
        for client in clients:
            client.result()
    assert (before, old & new) == (old, set())
    assert after & new
    assert "Traceback" not in server.log


def test_routes(server):
    with server.client() as client:
        assert client.get("/health").status_code == 200
        assert client.get("/tasks").json() == {"warm": ["other", "red"], "cool": ["blue", "other", "teal"]}
        assert [client.get(route).status_code for route in ("/docs", "/info")] == [404, 404]
    assert server.url.startswith("http://127.0.0.1:")
    assert "Warning" not in server.log


def test_bad_requests_are_told_the_cause(server, photo, images):
    image, multipart = ("image", ("a.png", photo)), {"content-type": "multipart/form-data; boundary=b"}
    start = b'--b\r\nContent-Disposition: form-data; name="image"; filename="a"\r\n\r\n'
    cases = [
        ({"files": {"image": ("a.png", b"text")}}, 400, "not a JPEG"),
        ({"files": {"image": ("a.png", b"")}}, 400, "not a JPEG"),
        ({"files": {"image": ("a.png", photo[:80])}}, 400, "truncated"),
        ({"files": [image], "data": {"task": "hot"}}, 404, "no task 'hot'. It has"),
        ({"files": [image], "data": {"tsak": "warm"}}, 400, "tsak"),
        ({"files": [image, image]}, 400, "repeated field"),
        ({"files": [image], "params": {"task": "warm"}}, 400, "no query"),
        ({"files": {"image": (None, str(images / "warm/val/red/0.png"))}}, 400, "no path or URL"),
        ({"files": {"task": (None, "warm")}}, 400, "the file `image`"),
        ({"files": [image, ("task", ("t.txt", b"warm"))]}, 400, "the text `task`"),
        ({"json": {"image": "a.png"}}, 415, "multipart form"),
        ({"content": b"no parts", "headers": multipart}, 400, "multipart"),
        ({"files": {"image": ("a.png", bytes(MAX_BYTES))}}, 413, "limit of 20 MB"),
        ({"content": iter([start, bytes(MAX_BYTES)]), "headers": multipart}, 413, "limit of 20 MB"),
    ]
    with server.client() as client:
        for request, status, cause in cases:
            answer = client.post("/predict", **request)
            assert (answer.status_code, cause in answer.json()["detail"]) == (status, True), answer.text
        assert post(client, photo).json()["label"] == "red"
    assert "Traceback" not in server.log


def begin_upload(server, photo, stack):
    """A request that the server has in hand. Its `finish` sends the rest, and reads the answer."""
    request = httpx.Request("POST", server.url, files={"image": ("a", photo)})
    connection = stack.enter_context(server.connect())
    headers = "".join(f"{name}: {value}\r\n" for name, value in request.headers.items())
    connection.sendall(
        f"POST /predict HTTP/1.1\r\n{headers}expect: 100-continue\r\nconnection: close\r\n\r\n".encode()
    )
    assert b"100 Continue" in connection.recv(100)

    def finish():
        connection.sendall(request.read())
        return connection.makefile().read()

    return finish


def test_overload_is_refused_and_passes(server, photo):
    with server.client() as client:
        with ExitStack() as stack:
            finish = [begin_upload(server, photo, stack) for _ in range(MAX_IN_HAND)]
            refused = post(client, photo)
            assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
            assert client.get("/health").status_code == 200
            assert '"label":"red"' in finish[0]()
        wait_for(lambda: post(client, photo).status_code == 200)
    assert "Traceback" not in server.log


def test_sigterm_finishes_the_requests_in_hand(pack, photo, tmp_path):
    def is_closed():
        try:
            with server.client() as client:
                client.get("/health")
        except httpx.TransportError:
            return True
        return False

    with serving(pack, tmp_path) as server, ExitStack() as stack:
        finish = [begin_upload(server, photo, stack) for _ in range(4)]
        server.process.terminate()
        wait_for(is_closed)
        assert all('"label":"red"' in one() for one in finish)
        server.process.join(120)
        assert server.process.exitcode == 0


def test_a_key_guards_answers_and_names(photo, tmp_path):
    random_pack("pack", kind="lowrank")
    with serving("pack", tmp_path, "--top-k", 1, variables={"PACKLIGHT_API_KEY": "sesame"}) as server:
        for key, status in [(b"", 401), (b"sesam\xe9", 401), (b"sesame", 200)]:
            with server.client(headers={"X-API-Key": key}) as client:
                answer = post(client, photo, "täsk 1")
                assert answer.status_code == client.get("/tasks").status_code == status
                assert client.get("/health").status_code == client.get("/").status_code == 200
        assert (answer.json()["task"], len(answer.json()["top_k"])) == ("täsk 1", 1)
        with server.client(headers={"X-API-Key": key}) as client:
            assert "lacks the statistics" in post(client, photo).json()["detail"]


def test_copying_over_the_served_pack_changes_no_answer_until_it_is_whole(photo, tmp_path):
    def answers(client):
        return [post(client, photo, f"täsk {number}").raise_for_status().json() for number in range(3)]

    expected = {}
    for seed, name in enumerate(["old", "new"]):
        random_pack(name, seed, kind="lowrank")
        predictor = load_pack(name).predictor()
        expected[name] = roughly([predictor.predict([photo], task)[0] for task in predictor.tasks])
    old, new = Path("old").read_bytes(), Path("new").read_bytes()
    quick = {"serving.live_pack._POLL_SECONDS": 0.01}
    with serving("old", tmp_path, patches=quick) as server, server.client() as client:
        for partial in (b"", new[: len(new) // 2], new[:-1], new[:-99] + old[-99:]):
            refusals = server.log.count("Still serving")
            server.pack.write_bytes(partial)
            wait_for(lambda before=refusals: server.log.count("Still serving") > before)
            assert answers(client) == expected["old"]
        for content in [new, old] * 10 + [new]:
            server.pack.write_bytes(content)
            assert all(line in own for line, *own in zip(answers(client), *expected.values(), strict=True))
        wait_for(lambda: answers(client) == expected["new"])
    assert "Traceback" not in server.log


def test_what_stops_it_from_starting(capsys, monkeypatch):
    random_pack("pack")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"port {port}: Address already in use" in refusal(capsys, "serve", "pack", "--port", port)
    assert "0-65535" in refusal(capsys, "serve", "pack", "--port", 70000)
    assert "neither empty" in refusal(capsys, "serve", "pack", "--api-key", "")
    assert "top-k must be" in refusal(capsys, "serve", "pack", "--top-k", 0)
    assert "absent" in refusal(capsys, "serve", "absent")
    monkeypatch.setattr(command, "find_spec", lambda name: None)
    assert "[serve]" in refusal(capsys, "serve", "pack")


def test_a_request_may_ask_several_tasks(server, photo):
    with server.client() as client:
        alone = [post(client, photo, task).json() for task in ("cool", "warm")]
        assert post(client, photo, ["cool", "warm"]).json() == roughly(alone)
        assert post(client, photo, ["warm", "hot"]).status_code == 404
        assert "at most 32 tasks" in post(client, photo, ["warm"] * 33).json()["detail"]


def test_metrics_and_the_log_tell_what_was_asked_and_nothing_of_the_images(pack, images, tmp_path):
    photos = [path.read_bytes() for path in sorted(images.glob("*/val/*/0.png"))]
    with (
        serving(pack, tmp_path, "--api-key", "sesame", patches={"serving.monitoring.RECENT": 6}) as server,
        server.client(headers={"x-api-key": "sesame"}) as client,
    ):
        lines = [post(client, photo, "warm").json() for photo in photos]
        assert post(client, b"no image").status_code == 400
        assert client.get("/a%0A%1Bb?secret").status_code == 404
        assert client.get("/metrics", headers={"x-api-key": ""}).status_code == 401
        families = text_string_to_metric_families(client.get("/metrics").text)
        log = server.log.splitlines()[1:]
    found = {(one.name, *one.labels.values()): one.value for own in families for one in own.samples}
    expected = {
        ("packlight_requests_total", "/predict", "200"): 7,
        ("packlight_requests_total", "/predict", "400"): 1,
        ("packlight_requests_total", "other", "404"): 1,
        ("packlight_request_seconds_count", "/predict"): 8,
        ("packlight_batch_size_sum",): 7,
        ("packlight_answers_total", "warm"): 7,
        ("packlight_unknown_share", "warm"): fmean(not line["known"] for line in lines[-6:]),
        ("packlight_mean_score", "warm"): fmean(line["score"] for line in lines[-6:]),
    }
    assert {key: found[key] for key in expected} == pytest.approx(expected)
    assert 0 < found["packlight_unknown_share", "warm"] < 1
    requests = [re.fullmatch(r"\S+ 127.0.0.1 (.*) \d+ ms", line)[1] for line in log]
    assert requests[6:9] == ["POST '/predict' 200", "POST '/predict' 400", r"GET '/a\n\x1bb' 404"]
