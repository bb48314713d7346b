import shlex

from harness import read_records


def test_sample_file_records_its_command_and_selects_projects_for_crawl(shell, gitlab):
    for number in range(12):
        topics = ["physics"] if number < 9 else []
        gitlab.world.ensure_project(f"acme/p{number}", topics=topics, starCount=number, archived=number % 2 == 0)
    result = shell.run_command(
        "sample", "--size", 4, "--topic", "physics", "--min-stars", 2, "--active-since", "2000-01-01"
    )
    assert "Drew 4 of 7 matching projects" in result.stdout
    lines = (shell.working_directory / "sample.txt").read_text().splitlines()
    paths = [line for line in lines if not line.startswith("#")]
    assert {f"acme/p{number}" for number in range(2, 9)} > set(paths)

    arguments = shlex.split(lines[1].removeprefix("# Command: copima "))
    assert "exists" in shell.run_command(*arguments, expected_exit_code=2).stderr
    shell.run_command(*arguments, "--to", "again.txt")
    assert (shell.working_directory / "again.txt").read_text().splitlines()[-4:] == paths
    shell.run_command("areas", "--projects-from", "sample.txt")
    assert {each["fullPath"] for each in read_records(shell.output_directory / "projects.jsonl")} == set(paths)
