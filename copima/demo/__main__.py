"""`python -m copima.demo` serves a seeded fake GitLab until it receives SIGINT."""

import argparse
import contextlib
import threading

from copima.demo import ADMIN_TOKEN, GUEST_TOKEN, SIZES, USER_TOKEN, FakeGitLab, create_seeded_world
from copima.demo.schema import EXCLUDED_DIRECTIVES

SETTING_OPTIONS = {
    "port": (int, "the TCP port; 0 selects a free port"),
    "max-complexity": (int, "the maximum query complexity"),
    "timeout-rows": (int, "the row count after which a query times out"),
    "rate-limit": (int, "the maximum number of requests per window"),
    "rate-window": (int, "the rate limit window, in seconds"),
    "request-ms": (float, "the latency per request, in milliseconds"),
    "row-ms": (float, "the latency per row, in milliseconds"),
    "workers": (int, "the number of requests that are processed concurrently"),
    "faults": (float, "the probability that a request fails"),
    "prefix": (str, "a URL root, such as /gitlab"),
    "link-origin": (str, "another origin for Link headers"),
    "certificate": (str, "a PEM certificate file; enables TLS"),
    "key": (str, "the private key file, if --certificate does not include the key"),
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m copima.demo", description="Serve a fake GitLab on this machine.")
    parser.add_argument("--size", choices=SIZES, default="demo")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--edition", choices=EXCLUDED_DIRECTIVES)
    parser.add_argument("--without", action="append", help="a type, field, argument or route to omit")
    for name, (value_type, help_text) in SETTING_OPTIONS.items():
        parser.add_argument(f"--{name}", type=value_type, help=help_text)
    options = {name: value for name, value in vars(parser.parse_args()).items() if value is not None}
    gitlab = FakeGitLab(create_seeded_world(options.pop("size"), options.pop("seed")), **options)
    try:
        gitlab.start()
    except OSError as error:
        parser.error(f"cannot start the server: {error}. Check --port, --certificate and --key.")
    print(gitlab.url, f"user: {USER_TOKEN}", f"guest: {GUEST_TOKEN}", f"admin: {ADMIN_TOKEN}", sep="\n", flush=True)
    with contextlib.suppress(KeyboardInterrupt):
        threading.Event().wait()
    gitlab.stop()


if __name__ == "__main__":
    main()
