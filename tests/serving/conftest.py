import pytest
from colours import paint_tasks, train


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    return paint_tasks(tmp_path_factory.mktemp("served"), 3)


@pytest.fixture(scope="session")
def pack(images):
    return train(images / "run", images, ["warm", "cool"]) / "pack.safetensors"
