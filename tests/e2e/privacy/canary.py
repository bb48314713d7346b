"""A user whose every identity contains "zq", which no other test data does."""

import re

USERNAME, NAME, EMAIL = "zqann", "Zqanna Zqlee", "zq@mail.example.org"
BRANCH = f"{USERNAME}/fix"
TEXT = (
    f"@{USERNAME} ({NAME}), Zqlee, Zqanna <{EMAIL}> and [Zqanna](mailto:{EMAIL}) at 203.0.113.9. See {BRANCH}, "
    f"https://gitlab.example.com/{USERNAME} and {USERNAME}/x#1.\nMerge branch '{USERNAME}-fix' into 'main'"
)


def add_canary_user(world):
    return world.add_row("users", username=USERNAME, name=NAME, publicEmail=EMAIL, bio="Zq bio")


def find_leaks(output_directory, other_pattern="zq"):
    """Return each occurrence in a file or a file name, including the portable state, with its context."""
    pattern = re.compile(rf"zq|203\.0\.113|{other_pattern}", re.IGNORECASE)
    leaks = []
    for path in output_directory.rglob("*"):
        text = f"{path.relative_to(output_directory)}\n{path.read_text() if path.is_file() else ''}"
        leaks += [
            f"{path.name}: {text[max(0, each.start() - 60) : each.end() + 30]}" for each in pattern.finditer(text)
        ]
    return leaks
