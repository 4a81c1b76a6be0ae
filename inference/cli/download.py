"""Fetch and check every file that some settings need, so that they then run offline."""

import argparse
import warnings

from inference.cli.plan import settings_from
from inference.errors import MagiflowWarning
from inference.support.remote import HubFiles
from inference.support.units import gigabytes


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("overrides", nargs="*", metavar="OVERRIDE", help="generate's, such as model=magi_4.5b_distill")
    parser.add_argument("--update", action="store_true", help="move on to the hub's newest commit")


def run(args: argparse.Namespace) -> None:
    settings = settings_from(args.overrides, "download")
    # The machine that downloads need not have the GPU that is named for the text encoder.
    if "device" in settings.model.text_encoder:
        settings.model.text_encoder["device"] = "cpu"

    from inference.checkpoint.downloaded import downloaded_path
    from inference.checkpoint.fetch import fetch
    from inference.checkpoint.locate import fetched
    from inference.checkpoint.network import UnreachableError
    from inference.engine.files import Files
    from inference.engine.stage_cache import StageCache

    files, stages = Files(settings), StageCache()
    remotes = list(files.remote())
    Files(settings, files.local_stages()).check(stages)
    try:
        fetch(sorted(remotes, key=lambda remote: bool(downloaded_path(remote))), verify=True, update=args.update)
    except UnreachableError:
        if args.update or files.missing():
            raise
        warnings.warn("The hub does not answer, so headers are checked, and not hashes.", MagiflowWarning, stacklevel=1)
    files.check(stages)
    for remote in remotes:
        path = fetched(remote)
        parts = {part for name in remote.names for part in path.glob(name)} if isinstance(remote, HubFiles) else {path}
        print(f"{remote.key:<24}{gigabytes(sum(part.stat().st_size for part in parts)):>9}  {path}")
    for repository, commit in files.revisions().items():
        print(f"{repository} is at {commit}.")
    print(f"Every file of {settings.model.name} is here and checked. These settings now need no network.")
