"""Pure functions that convert a row from GitLab into the stored record. Each accepts a row with missing fields."""

from copima.records import Record, get_numeric_id

WORK_ITEM_STATES = {"OPEN": "opened", "CLOSED": "closed"}


def normalize_job(job: Record) -> Record:
    """Set the durations that have not ended to null.

    GitLab computes them up to the time of the request (app/models/concerns/ci/has_status.rb), so they differ in every
    response although the job has not changed.
    """
    return job | _clear_running_durations(job, "queuedDuration", "startedAt", "finishedAt")


def normalize_deployment(deployment: Record) -> Record:
    """Remove from the deployment's job the values that depend on the time of the request."""
    if not isinstance(job := deployment.get("deployable"), dict):
        return deployment
    job = job | _clear_running_durations(job, "queued_duration", "started_at", "finished_at")
    for name, volatile_fields in (("user", {"local_time"}), ("runner", {"online", "status", "job_execution_status"})):
        if isinstance(job.get(name), dict):
            job[name] = {field: value for field, value in job[name].items() if field not in volatile_fields}
    return deployment | {"deployable": job}


def _clear_running_durations(job: Record, queued_duration: str, started_at: str, finished_at: str) -> Record:
    if started_at not in job or (job.get(finished_at) and job[started_at]):
        return {}
    field = "duration" if job[started_at] else queued_duration
    return {field: None} if field in job else {}


def normalize_epic(epic: Record) -> Record:
    """Convert the `state` of a work item to the values of an epic."""
    return epic | {"state": WORK_ITEM_STATES[epic["state"]]} if epic.get("state") in WORK_ITEM_STATES else epic


def normalize_issue(issue: Record) -> Record:
    """Convert the `id`, `state` and `type` of a work item to those of its issue. Both are the same database row."""
    if "/WorkItem/" not in issue["id"]:
        return issue
    issue = normalize_epic(issue) | {"id": f"gid://gitlab/Issue/{get_numeric_id(issue['id'])}"}
    if work_item_type := issue.pop("workItemType", None):
        issue["type"] = work_item_type["name"].upper().replace(" ", "_")
    return issue
