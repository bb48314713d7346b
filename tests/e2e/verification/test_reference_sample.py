import subprocess
import sys
from urllib.request import urlopen

import pytest
from harness import SHARED_DIRECTORY

pytestmark = pytest.mark.shared


@pytest.fixture
def reference_url(shell):
    options = "serve --size small --seed 5 --port 0 --request-ms 0 --row-ms 0"
    command = [sys.executable, "-B", "-m", "reference_gitlab", *options.split()]
    with subprocess.Popen(command, cwd=SHARED_DIRECTORY, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = process.stdout.readline().strip()
            shell.environment |= {"GITLAB_HOST": url, "GITLAB_TOKEN": "glpat-reference-user-token"}
            yield url
        finally:
            process.kill()


@pytest.mark.parametrize("crawl_flags", [(), ("--pseudonymize",)], ids=["plain", "pseudonymized"])
def test_verify_allows_changes_and_finds_missing_issue_on_reference(
    shell, reference_url, verify, edit_records, crawl_flags
):
    shell.run_command("crawl", "--steps", "areas,resources", *crawl_flags)
    _, counts = verify(sample_size=60)
    assert len(counts) == 7 and all(cells.keys() == {"equal"} for cells in counts.values())

    for event in ("a_day_passes", "upheaval"):
        urlopen(f"{reference_url}/-/{event}", b"").close()
    _, counts = verify(sample_size=60)
    assert counts["issues"]["changed"] and counts["issues"]["unverified"] == 1

    largest_file = max(shell.output_directory.rglob("merge_requests.jsonl"), key=lambda path: path.stat().st_size)
    edit_records(largest_file, lambda records: records[:20] + records[21:])
    assert verify(sample_size=60, expected_exit_code=1)[1]["merge_requests"]["different"] == 1
