from types import SimpleNamespace

import pytest
from kinds import train, write_all
from support import tiny_vit


@pytest.fixture(scope="session")
def world(tmp_path_factory):
    root = tmp_path_factory.mktemp("kinds")
    return SimpleNamespace(root=write_all(root), backbone=tiny_vit(root / "vit"))


@pytest.fixture(scope="session")
def run(world):
    """A task of each target in one pack. Tests must not change it."""
    return train(world.root / "run", world)


@pytest.fixture
def pack(run):
    return run / "pack.safetensors"
