import pytest
from colours import paint_tasks, train
from running_server import serving


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    return paint_tasks(tmp_path_factory.mktemp("served"), 3)


@pytest.fixture(scope="session")
def pack(images):
    return train(images / "run", images, ["warm", "cool"]) / "pack.safetensors"


@pytest.fixture(scope="session")
def server(pack, tmp_path_factory):
    with serving(pack, tmp_path_factory.mktemp("server")) as running:
        yield running


@pytest.fixture
def photo(images):
    return (images / "warm/val/red/0.png").read_bytes()
