"""Which sites may use the server, and where it may listen. Nothing here binds any address but loopback."""

import asyncio
import socket

import pytest
from fastapi import HTTPException, Request
from running_server import post, serving
from support import random_pack, refusal

from packlight.serving.access import Access


def test_other_sites_are_refused(server, photo):
    port = server.url.rpartition(":")[2]
    own = [{}, {"Origin": server.url}, {"Host": f"[::1]:{port}"}, {"Host": "LOCALHOST"}]
    own += [{"Host": "localhost:9", "Origin": "http://localhost:9"}]  # Through a tunnel.
    hosts = ["other.example", "localhost.other.example", "127.0.0.1.example", "a@localhost", "192.0.2.7", ""]
    origins = ["https://other.example", f"http://other.example:{port}", "null", "http://127.0.0.1:9", ""]
    foreign = [{"Host": host} for host in hosts] + [{"Origin": origin} for origin in origins]
    foreign += [{"Host": f"other.example:{port}", "Origin": f"http://other.example:{port}"}]
    foreign += [{"Host": "other.example", "X-Forwarded-Host": "localhost"}]
    with server.client() as client:
        for headers in own + foreign:
            client.headers = headers
            answers = [post(client, photo), *map(client.get, ["/", "/tasks", "/health"])]
            assert {answer.status_code for answer in answers} == {200 if headers in own else 403}, headers
        assert "--allow-host" in answers[0].json()["detail"]


def test_allow_host_adds_names(tmp_path):
    random_pack("pack")
    cases = [
        ({"Host": "a.example", "Origin": "https://a.example"}, 200),
        ({"Host": "b.example:8443"}, 200),
        ({"Origin": "https://b.example", "X-Forwarded-For": "192.0.2.7"}, 200),  # A proxy rewrote the host.
        ({}, 200),
        ({"Host": "c.a.example"}, 403),
        ({"Host": "a.example", "Origin": "https://c.example"}, 403),
    ]
    flags = ["--allow-host", "a.example", "--allow-host", "B.example"]
    with serving("pack", tmp_path, *flags) as server, server.client() as client:
        for headers, status in cases:
            assert client.get("/tasks", headers=headers).status_code == status, headers


@pytest.mark.parametrize(
    ("address", "key", "names", "headers", "allowed"),
    [
        ("0.0.0.0", None, [], {"host": "192.0.2.7:80", "origin": "http://192.0.2.7:80"}, True),
        ("::", None, [], {"host": "[2001:db8::1]:80"}, True),
        ("0.0.0.0", None, [], {"host": "192.0.2.7", "origin": "http://192.0.2.8"}, False),
        ("0.0.0.0", None, [], {"host": "a.example"}, False),
        ("0.0.0.0", "sesame", [], {"host": "a.example"}, True),
        ("127.0.0.1", "sesame", [], {"host": "127.0.0.1", "origin": "https://a.example"}, True),
        ("0.0.0.0", "sesame", ["b.example"], {"host": "a.example"}, False),
        ("127.0.0.1", None, [], {}, True),
    ],
)
def test_names_beyond_loopback_and_with_a_key(address, key, names, headers, allowed):
    request = Request({"type": "http", "headers": [(k.encode(), v.encode()) for k, v in headers.items()]})
    checking = Access(address, key, key is None, names).check_site(request)
    if allowed:
        asyncio.run(checking)
    else:
        with pytest.raises(HTTPException, match="403"):
            asyncio.run(checking)


def test_listening_beyond_loopback_needs_a_key_or_the_flag(capsys, monkeypatch):
    def bind_nothing(*_, **__):
        raise OSError("it would have listened")

    monkeypatch.setattr(socket, "create_server", bind_nothing)
    random_pack("pack")
    for host in ("0.0.0.0", "::", "192.0.2.7", "0", ""):
        assert "--no-api-key" in refusal(capsys, "serve", "pack", "--host", host)
    for flags in (["0.0.0.0", "--no-api-key"], ["::", "--api-key", "sesame"], ["::1"], ["localhost"]):
        assert "would have listened" in refusal(capsys, "serve", "pack", "--host", *flags)
    assert "conflicts" in refusal(capsys, "serve", "pack", "--no-api-key", "--api-key", "sesame")
    for name in ("*", "https://a.example", "a.example:80", ""):
        assert "takes a name" in refusal(capsys, "serve", "pack", "--allow-host", name)
