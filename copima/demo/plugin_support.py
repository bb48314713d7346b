"""Two lists that only the plugin in examples/ fetches: Terraform states and badges."""

from copima.demo.http import FakeRequest, FakeResponse
from copima.demo.record_types import declare_record_type
from copima.demo.rest import register_route, require_permission
from copima.demo.rest_records import paginate_rows
from copima.demo.rows import EXTERNAL_URL, Fields, Row
from copima.demo.schema import SCHEMA_FILES

SCHEMA_FILES.append("plugin.graphql")

declare_record_type(
    "terraform_states",
    "TerraformState",
    lambda row: {"name": f"stage-{row.number}"},
    model_name="Terraform::State",
    list_field="terraformStates",
    is_default=False,
)
declare_record_type("badges", "Badge", lambda row: {"name": f"Badge {row.number}"}, is_default=False)


def serialize_badge(badge: Row) -> Fields:
    urls = {"link_url": f"{EXTERNAL_URL}/%{{project_path}}", "image_url": f"{EXTERNAL_URL}/{badge.number}.svg"}
    return {"id": badge.number, "name": badge["name"], **urls, "kind": badge.area.type.lower()}


@register_route("/projects/{project}/badges")
@register_route("/groups/{group}/badges")
def list_badges(request: FakeRequest, area: Row) -> FakeResponse:
    """List the badges of `area`, including those of its ancestor groups."""
    require_permission(request, area, "badges")
    badges = [badge for owner in area.get_lineage() for badge in owner.get_list("badges")]
    return paginate_rows(request, badges, serialize_badge, "asc")
