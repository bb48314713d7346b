import json
import re

import pytest
from harness import read_records


@pytest.fixture
def edit_records():
    def rewrite_file(path, edit):
        path.write_text("".join(json.dumps(record) + "\n" for record in edit(read_records(path))))

    return rewrite_file


@pytest.fixture
def verify(shell):
    """A function that runs verify --sample, and returns its output and the counts in its table by resource."""

    def run_verification(*arguments, sample_size=50, **options):
        output = shell.run_command("verify", "--sample", sample_size, *arguments, **options).stdout
        rows = re.findall(r"^(\w+)((?: +[\d,]+){5})$", output, re.MULTILINE)
        columns = ("equal", "changed", "unverified", "different", "failed")
        counts = {name: zip(columns, map(int, cells.replace(",", "").split()), strict=True) for name, cells in rows}
        return output, {name: {column: n for column, n in cells if n} for name, cells in counts.items()}

    return run_verification
