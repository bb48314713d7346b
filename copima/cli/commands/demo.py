"""copima demo."""

import time
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from copima.cli.terminal import print_message
from copima.exceptions import COMPLETE

if TYPE_CHECKING:
    from copima.config.load import Config

DEMO_RESOURCES = ("wikis", "project_features")


def demo(
    output: Annotated[Path, typer.Option(metavar="DIR", help="The output directory of the mirror.")] = Path(
        "demo-output"
    ),
) -> None:
    """Crawl a fake GitLab on this machine. It needs no token and no network, and ignores your configuration."""
    import os

    from copima.archive.site import list_missing_packages
    from copima.config.load import Config
    from copima.config.options import Options
    from copima.demo import ADMIN_TOKEN, FakeGitLab, create_seeded_world
    from copima.demo.seed_access import AUDIT_RESOURCES, widen_access
    from copima.runner import run_in_new_process
    from copima.spiders.mirroring import MirroringSpider

    os.environ["no_proxy"] = "127.0.0.1"
    with FakeGitLab(create_seeded_world("demo")) as gitlab:
        _adopt_demo_mirror(output, gitlab.url)
        options = Options(host=gitlab.url, token=ADMIN_TOKEN, output=output, rate_limit=0)
        crawl_options = replace(options, with_=(*DEMO_RESOURCES, *AUDIT_RESOURCES), private_user_fields=True)
        if (code := run_in_new_process(MirroringSpider, Config(crawl_options), name="crawl")) == COMPLETE:
            widen_access(gitlab.world)
            code = _run_sync(Config(replace(options, only=("members", "shares")), sources={"only": "the demo"}))
    if code != COMPLETE:
        raise typer.Exit(code)
    print_message(f"The mirror of the fake GitLab is in {output}. Try: copima status --output {output}")
    print_message(f"For an access review, try: copima audit --output {output}")
    if list_missing_packages():
        print_message('To browse it as a website with charts, install the site extra: pip install ".[site]"')
        return
    from copima.archive.site.build import build_site

    directory = output.with_name(f"{output.name}-site")
    build_site(output, directory, None, print_message)
    print_message(f"Open the site: {(directory / 'index.html').absolute().as_uri()}")


def _run_sync(config: Config) -> int:
    """Give the mirror a history. A process can run only one crawl, and the history has whole seconds."""
    import multiprocessing

    from copima.cli.repeating import run_sync

    time.sleep(1 - time.time() % 1)
    child = multiprocessing.get_context("spawn").Process(target=run_sync, args=(config,))
    child.start()
    child.join()
    return child.exitcode or COMPLETE


def _adopt_demo_mirror(output: Path, host: str) -> None:
    """Set the host of the demo mirror in `output` to `host`, because the fake gets a new port on each run."""
    from copima.storage.manifest import read_manifest, write_manifest
    from copima.storage.mirror import Mirror

    if (manifest := read_manifest(output)) and manifest.demo:
        manifest.host = host
        write_manifest(output, manifest)
    elif not output.exists():
        with Mirror(output, host, "demo") as mirror:
            mirror.manifest.demo = True
            mirror.save_manifest()


def register_commands(app: typer.Typer) -> None:
    app.command()(demo)
