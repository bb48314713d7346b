"""Seeds a case of each finding of `copima audit`. It draws no random numbers."""

from copima.demo import seed_activity, seed_optional  # noqa: F401 (they register the earlier seed steps)
from copima.demo.clock import DAY, format_timestamp
from copima.demo.permissions import get_members
from copima.demo.rows import Row
from copima.demo.seed import Seeder, register_seed_step
from copima.demo.world import World

CONTRACTORS_PATH, ABANDONED_PATH = "contractors", "contractors/prototype"
# The optional resources that the checks read.
AUDIT_RESOURCES = ("personal_access_tokens", "access_tokens", "deploy_tokens", "deploy_keys")


def _find_group_project(world: World) -> Row:
    return next(project for project in world.get_rows("projects") if project["group"] and not project["archived"])


@register_seed_step
def seed_audit_cases(seeder: Seeder) -> None:
    if not seeder.size.has_audit_cases:
        return
    world, add_row, project = seeder.world, seeder.world.add_row, _find_group_project(seeder.world)

    def format_day(day_offset: int) -> str:
        return format_timestamp(seeder.end_time + day_offset * DAY)

    seeder.set_time(seeder.end_time - 400 * DAY)
    blocked_user, inactive_user = (
        add_row("users", username="former-lead", state="blocked"),
        add_row("users", username="on-leave"),
    )
    consultant = add_row("users", username="consultant", external=True, twoFactorEnabled=False)
    bot = add_row("users", username=f"project_{project.number}_bot", type="PROJECT_BOT", bot=True)
    for user in world.get_rows("users"):
        user.fields["lastActivityOn"] = format_day(
            -200 if user in (blocked_user, inactive_user) else -(user.number % 20)
        )[:10]

    # The group's only Owner has left, and its members can access another project through a share.
    contractors = world.ensure_group(CONTRACTORS_PATH, visibility="private", description="External developers")
    for user, level in ((blocked_user, 50), (consultant, 40), (inactive_user, 30)):
        add_row("members", contractors, user=user, level=level, createdBy=world.admin)
    add_row("shares", project, group=contractors, level=40, expiresAt=format_day(20))
    world.push_commit(abandoned := world.ensure_project(ABANDONED_PATH, visibility="private"))
    abandoned.fields["isDefaultBranchProtected"] = False

    add_row("members", project, user=bot, level=40, expiresAt=format_day(10))
    token_fields = {"user": bot, "scopes": ("api",), "expiresAt": format_day(10), "lastUsedAt": format_day(-1)}
    add_row("access_tokens", project, name="release", **token_fields)
    add_row("personal_access_tokens", user=inactive_user, name="laptop", expiresAt=format_day(-35))
    add_row("deploy_tokens", project, name="registry", scopes=("read_registry",), expiresAt=format_day(300))
    add_row("deploy_keys", project, title="mirror", canPush=True)
    add_row("approval_rules", project, name="Security", groups=(project["group"],))


def widen_access(world: World) -> None:
    """Make the changes that a later sync detects: raise a member's role and a project's visibility."""
    contractors = world.ensure_group(CONTRACTORS_PATH)
    world.update_row(get_members(contractors)[-1], level=40)
    for area in (contractors, world.ensure_project(ABANDONED_PATH)):
        world.update_row(area, visibility="internal")
