import pytest
from colours import COLOURS, paint, train


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    root = tmp_path_factory.mktemp("served")
    for task, colours in COLOURS.items():
        paint(root / task / "train", colours, 12)
        paint(root / task / "val", colours, 3)
    return root


@pytest.fixture(scope="session")
def pack(images):
    return train(images / "run", images, ["warm", "cool"]) / "pack.safetensors"
