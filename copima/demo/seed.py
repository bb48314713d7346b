"""Generates instances from a random seed. Counts are long-tailed, and every size includes the edge cases."""

import random
from collections.abc import Callable
from dataclasses import dataclass, replace

from copima.demo.clock import DAY, HOUR, format_timestamp
from copima.demo.rows import Row
from copima.demo.world import World


@dataclass(frozen=True)
class InstanceSize:
    groups: int
    projects: int
    users: int
    issues: int
    merge_requests: int
    pipelines: int
    commits: int
    # The busiest projects get reviews, references and deployments.
    collaborative_projects: int = 0
    # It has a case of each finding of `copima audit`.
    has_audit_cases: bool = False


SIZES = {
    "tiny": InstanceSize(3, 6, 10, 24, 14, 16, 60),
    "small": InstanceSize(10, 40, 80, 600, 400, 700, 4_000, 5),
    "typical": InstanceSize(60, 500, 1_000, 6_000, 4_000, 8_000, 50_000),
}
SIZES["demo"] = replace(SIZES["small"], has_audit_cases=True)
GROUP_NAMES = ["platform", "data", "web", "mobile", "security", "research", "payments", "tools", "search", "design"]
COMPONENT_NAMES = [
    "api",
    "gateway",
    "scheduler",
    "dashboard",
    "importer",
    "cache",
    "sdk",
    "billing",
    "docs",
    "metrics",
    "auth",
]
TITLE_VERBS = ["Fix", "Add", "Speed up", "Document", "Remove", "Simplify", "Test", "Upgrade"]
TITLE_OBJECTS = [
    "retries",
    "paging",
    "login",
    "the export",
    "error messages",
    "the build",
    "time zones",
    "Ünïcode names ✓",
]
TOPICS = ["inner-source", "python", "kubernetes", "frontend", "machine-learning", "library", "cli", "observability"]
GROUP_LABEL_COLORS = {"bug": "#d9534f", "feature": "#428bca", "docs": "#5cb85c", "good first issue": "#7057ff"}
HISTORY_SECONDS = 730 * DAY


class Seeder:
    """The state shared by the seed steps. It sets the server's clock, from which new rows get their timestamps."""

    def __init__(self, size: InstanceSize, seed: int) -> None:
        self.world, self.size, self.rng = World(), size, random.Random(seed)
        self.end_time = (
            self.world.clock.get_time() // DAY * DAY - HOUR
        )  # constant during one day, so that a seed is reproducible
        self.start_time = self.end_time - HISTORY_SECONDS
        self.users = [self.world.user, self.world.guest]

    def set_time(self, timestamp: float) -> str:
        self.world.clock.frozen_time = min(timestamp, self.end_time)
        return format_timestamp(self.world.clock.frozen_time)

    def advance_time(self, median_seconds: float) -> str:
        """Advance the clock by a log-normally distributed duration, and return the new timestamp."""
        return self.set_time(self.world.clock.get_time() + median_seconds * self.rng.lognormvariate(0, 1))

    def draw_boolean(self, probability: float) -> bool:
        return self.rng.random() < probability

    def choose_weighted(self, **weights: float) -> str:
        return self.rng.choices(list(weights), list(weights.values()))[0]

    def sample_rows(self, rows: list[Row], max_count: int) -> list[Row]:
        return self.rng.sample(rows, self.rng.randint(0, min(max_count, len(rows))))

    def generate_title(self) -> str:
        return (
            f"{self.rng.choice(TITLE_VERBS)} {self.rng.choice(TITLE_OBJECTS)} in the {self.rng.choice(COMPONENT_NAMES)}"
        )

    def choose_user(self, project: Row) -> Row:
        """Return a member of `project` with probability 0.8, and otherwise any user."""
        members = [member["user"] for member in project.get_list("projectMembers")]
        return self.rng.choice(members if members and self.draw_boolean(0.8) else self.users)


SEED_STEPS: list[Callable[[Seeder], None]] = []  # run in order of registration


def register_seed_step(function: Callable[[Seeder], None]) -> Callable[[Seeder], None]:
    SEED_STEPS.append(function)
    return function


def create_seeded_world(size: str = "tiny", seed: int = 1) -> World:
    seeder = Seeder(SIZES[size], seed)
    for seed_step in SEED_STEPS:
        seed_step(seeder)
    seeder.world.clock.frozen_time = None
    return seeder.world


@register_seed_step
def seed_users(seeder: Seeder) -> None:
    for account in seeder.world.get_rows("users"):
        account.fields["createdAt"] = account.fields["updatedAt"] = seeder.set_time(seeder.start_time - 400 * DAY)
    for _ in range(seeder.size.users - 4):
        seeder.advance_time(200 * DAY / seeder.size.users)
        user = seeder.world.add_row(
            "users", organization="Example", location=seeder.choose_weighted(Berlin=3, Lisbon=2, Osaka=1)
        )
        user.fields |= {
            "jobTitle": seeder.choose_weighted(Engineer=5, Analyst=1),
            "bio": f"Works on the {seeder.rng.choice(COMPONENT_NAMES)}",
        }
        user.fields["publicEmail"] = f"{user['username']}@example.com" if seeder.draw_boolean(0.4) else None
        user.fields["state"] = "blocked" if user.number % 20 == 5 else "active"
        seeder.users.append(user)
    seeder.users.append(seeder.world.ensure_ghost_user())


def seed_area_resources(seeder: Seeder, area: Row, labels: dict[str, str]) -> None:
    """Add members, labels, milestones and boards to the group or project `area`."""
    add_row = seeder.world.add_row
    members = seeder.rng.sample(seeder.users[2:-1], seeder.rng.randint(1, 4)) + (
        [seeder.world.user] if area.number % 2 else []
    )
    for user, level in zip(members, (50, 40, 30, 30, 20), strict=False):
        add_row(
            "members",
            area,
            user=user,
            level=level,
            expiresAt=format_timestamp(seeder.end_time + 90 * DAY) if seeder.draw_boolean(0.1) else None,
        )
    created_labels = [
        add_row("labels", area, title=title, color=color, description=title) for title, color in labels.items()
    ]
    if area.number % 3 == 1:
        add_row("labels", area, title="legacy", archived=True)
    for quarter in range(seeder.rng.randint(0, 3)):
        due_time = seeder.end_time + (quarter - 1) * 90 * DAY
        dates = {
            "startDate": format_timestamp(due_time - 90 * DAY),
            "dueDate": format_timestamp(due_time),
            "expired": due_time < seeder.end_time,
        }
        add_row(
            "milestones",
            area,
            title=f"Quarter {quarter + 1}",
            state="closed" if due_time < seeder.end_time else "active",
            **dates,
        )
    if area.number % 3 == 1:
        board = add_row("boards", area)
        for position, label in enumerate(created_labels):
            add_row("lists", board, title=label["title"], label=label, position=position)


@register_seed_step
def seed_groups(seeder: Seeder) -> None:
    for index in range(seeder.size.groups):
        seeder.set_time(seeder.start_time + index * HOUR)
        existing_groups, name = seeder.world.get_rows("groups"), GROUP_NAMES[index % len(GROUP_NAMES)]
        parent = (
            seeder.rng.choice(existing_groups) if index % 3 == 1 or (index > 3 and seeder.draw_boolean(0.4)) else None
        )
        visibility = (
            parent["visibility"] if parent else ("public", "internal", "private")[index // 3 % 3 if index != 2 else 2]
        )
        path = name + str(index // len(GROUP_NAMES) or "")
        group = seeder.world.add_row("groups", parent, path=path, name=path.title(), visibility=visibility)
        group.fields["description"] = f"The {name} team"
        seed_area_resources(seeder, group, GROUP_LABEL_COLORS)
        for _ in range(seeder.rng.randint(1, 4)):
            seeder.advance_time(20 * DAY)
            seeder.world.add_row(
                "audit_events", group, details={"add": "user_access", "as": "Developer", "ip_address": "192.0.2.1"}
            )


@register_seed_step
def seed_projects(seeder: Seeder) -> None:
    all_groups = seeder.world.get_rows("groups")
    for index in range(seeder.size.projects):
        seeder.set_time(seeder.start_time + 5 * DAY + index / seeder.size.projects * HISTORY_SECONDS / 2)
        owner = seeder.world.user if index % 25 == 3 else all_groups[index % len(all_groups)]
        component, visibility = COMPONENT_NAMES[index % len(COMPONENT_NAMES)], owner["visibility"] or "public"
        project = seeder.world.add_row(
            "projects",
            owner,
            path=component + (f"-{index // len(COMPONENT_NAMES)}" if index >= len(COMPONENT_NAMES) else ""),
            description=f"The {component} of {owner['name']}" if seeder.draw_boolean(0.85) else None,
            visibility="private" if index > 5 and seeder.draw_boolean(0.15) else visibility,
            archived=index % 12 == 4,
            topics=seeder.rng.sample(TOPICS, seeder.rng.randint(0, 3)),
            starCount=int(3 * seeder.rng.paretovariate(1.1)) - 3,
            forksCount=int(seeder.rng.paretovariate(1.3)) - 1,
        )
        seed_area_resources(
            seeder, project, {"needs review": "#f0ad4e", "backend": "#34495e"} if index % 2 == 0 else {}
        )
        if index % 5 == 0:
            seeder.world.add_row("snippets", project, title="Run it locally", author=seeder.choose_user(project))
            seeder.world.add_row("container_repositories", project, name=component, tagsCount=seeder.rng.randint(1, 40))
