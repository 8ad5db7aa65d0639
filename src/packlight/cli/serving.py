"""`serve`."""

import os
from argparse import Namespace
from importlib.util import find_spec

from packlight.cli.packs import asking_for, check_tasks
from packlight.errors import require
from packlight.files import user_path
from packlight.inference.pack import load_pack
from packlight.inference.predictor import Predictor
from packlight.inference.task_networks import usable_device
from packlight.runs.hardware import keep_freed_memory


def serve(options: Namespace) -> None:
    require(
        all(map(find_spec, ("fastapi", "uvicorn", "python_multipart", "prometheus_client"))),
        "serving needs the extra `serve`: pip install '/path/to/clone[serve]'",
    )
    from packlight.serving import server
    from packlight.serving.access import Access
    from packlight.serving.batching import Batcher
    from packlight.serving.live_pack import LivePack

    key = os.environ.get("PACKLIGHT_API_KEY") if options.api_key is None else options.api_key
    access = Access(options.host, key, options.no_api_key, options.allow_host)
    asking, device = asking_for(options, options.top_k), usable_device(options.device)
    keep_freed_memory()

    def load() -> Predictor:
        predictor = load_pack(options.pack, options.allow_import).predictor(device)
        check_tasks(options, asking, predictor.tasks.values())
        return predictor

    server.serve(LivePack(user_path(options.pack), load), access, Batcher(asking), options.port)
