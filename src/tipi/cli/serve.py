"""`tipi serve`: adapt named streams behind HTTP."""

import logging
import os
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

from typer import Option

from tipi.cli.image_options import BitDepth
from tipi.cli.options import (
    Device,
    MethodName,
    Model,
    Preset,
    Settings,
    SourceImages,
    Weights,
    parse_settings,
)
from tipi.common.errors import TipiError


def serve(
    model: Model,
    weights: Weights = None,
    method: MethodName = None,
    preset: Preset = None,
    options: Settings = None,
    source_data: SourceImages = None,
    device: Device = None,
    bit_depth: BitDepth = None,
    host: Annotated[
        str, Option(help="Any but loopback needs a token in the variable TIPI_TOKEN.")
    ] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    state: Annotated[Path, Option(help="The folder for checkpoints.")] = Path("tipi-state"),
    checkpoint_every: Annotated[
        int, Option(min=1, max=86400, help="Seconds between checkpoints.")
    ] = 60,
    evict_after: Annotated[
        int, Option(min=1, help="Idle seconds before a stream leaves memory.")
    ] = 3600,
    max_body: Annotated[int, Option(min=1, help="Megabytes in a request.")] = 50,
    max_batch: Annotated[int, Option(min=1, help="Samples in a request.")] = 64,
    max_streams: Annotated[int, Option(min=1, help="Streams, in memory or on disk.")] = 256,
    max_queue: Annotated[int, Option(min=1, help="Requests in hand at once.")] = 64,
) -> None:
    """Serve a model over HTTP. Each named stream adapts on its own."""
    if not all(map(find_spec, ("fastapi", "uvicorn", "prometheus_client"))):
        raise TipiError(
            "serving needs the `serve` extra; install it with "
            "`pip install fastapi uvicorn prometheus-client`"
        )

    from tipi.cli.terminal import console
    from tipi.serve.access import TOKEN, listen
    from tipi.serve.folder import claimed
    from tipi.serve.limits import Limits

    chosen = {"preset": preset} | parse_settings(options)
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    limits = Limits(body=max_body * 10**6, batch=max_batch, streams=max_streams, queue=max_queue)
    token = os.environ.get(TOKEN, "").strip()  # An option would show in the list of processes.
    with listen(host, port, token) as listener, claimed(state) as folder:
        # Importing torch takes seconds, which the mistakes above should not wait for.
        from tipi import methods
        from tipi.common.devices import usable_device
        from tipi.models import load_model
        from tipi.predict.source_data import source_batches
        from tipi.serve.classifier import Classifier
        from tipi.serve.server import Server

        settings = methods.configure(method or methods.DEFAULT, **chosen)
        target = usable_device(device)
        name = Path(os.path.abspath(model)).name  # noqa: PTH100 (a link keeps its own name)
        pretrained = load_model(model, weights)
        clean = source_batches(source_data, pretrained.preprocessing, bit_depth)
        classifier = Classifier(name, pretrained, settings, target, bit_depth, clean)
        server = Server(classifier, folder, limits, token)
        server.stop_on_signals()
        address, port = listener.getsockname()[:2]
        url = f"http://{f'[{address}]' if ':' in address else address}:{port}"
        console.print(f"serving {name} with {settings.name} at {url}; state is in {state}")
        server.run(listener, checkpoint_every=checkpoint_every, evict_after=evict_after)
