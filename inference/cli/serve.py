"""Watch a video as it is made, and steer it from a browser."""

import argparse
import os
import signal
import sys
import warnings
from contextlib import suppress
from dataclasses import replace

from inference.cli.options import add_number, add_repeatable
from inference.errors import MagiflowWarning


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("overrides", nargs="*", metavar="OVERRIDE", help="generate's, such as model=micro_wan")
    parser.add_argument("--host", default="127.0.0.1", help="any but loopback needs a secret in MAGIFLOW_TOKEN")
    add_number(parser, "--port", 8000, "0 takes a free port")
    add_repeatable(parser, "--allow-host", "a further name of this server, or its proxy", metavar="NAME")


def run(args: argparse.Namespace) -> None:
    from inference.cli.plan import settings_from
    from inference.serve.access import TOKEN_VARIABLE, Access

    access = Access(args.host, args.port, args.allow_host, os.environ.get(TOKEN_VARIABLE))
    settings = replace(settings_from(args.overrides, "serve"), progress=False)
    with access.listen() as listener:
        print(f"Loading {settings.model.name} and warming it up...", file=sys.stderr)

        from inference.engine.pipeline import Pipeline
        from inference.serve.limits import Limits
        from inference.serve.model import ServedModel
        from inference.serve.server import Server

        model = ServedModel(Pipeline(settings, overrides=args.overrides), Limits())
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        server = Server(model, access, listener)
        with server.running():
            model.warm_up()
            # Later warnings are about clients' prompts. Python would keep each one, and the log is not their place.
            warnings.simplefilter("ignore", MagiflowWarning)
            with suppress(KeyboardInterrupt):
                print(model.summary(), file=sys.stderr)
                print(f"Open {server.address}/", flush=True)
                server.work()
