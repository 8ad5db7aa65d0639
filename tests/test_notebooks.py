import os

import nbformat
import pytest
from jupyter_client import AsyncKernelManager
from jupyter_core.utils import run_sync
from nbclient import NotebookClient
from support import ROOT


@pytest.fixture(scope="module")
def kernel():
    """One for all notebooks, since importing the libraries takes longer than most of them."""
    manager = AsyncKernelManager()
    run_sync(manager.start_kernel)(env={**os.environ, "OMP_NUM_THREADS": "1"})
    yield manager
    run_sync(manager.shutdown_kernel)(now=True)


@pytest.mark.parametrize("path", sorted((ROOT / "notebooks").glob("*.ipynb")), ids=lambda path: path.stem)
@pytest.mark.long
def test_a_notebook_runs_in_an_empty_folder_and_draws(path, tmp_path, kernel):
    notebook = nbformat.read(path, 4)
    notebook.cells.insert(0, nbformat.v4.new_code_cell(f"%reset -f\n%cd -q {tmp_path}"))
    client = NotebookClient(notebook, kernel, timeout=300)
    client.execute()
    client.kc.stop_channels()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)
