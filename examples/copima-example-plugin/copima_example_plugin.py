"""Adds two resources: `copima crawl --with terraform_states,badges`."""

from copima.plugins import GraphQLResource, RestResource

RESOURCES = [
    GraphQLResource(
        name="terraform_states",
        connection="terraformStates",
        node_type="TerraformState",
        fields=("name", "createdAt", "updatedAt", "lockedAt", "lockedByUser.id", "lockedByUser.name"),
        # A state is often named after a branch or a person.
        personal_fields={"name": "text", "lockedByUser.id": "id", "lockedByUser.name": "name"},
    ),
    RestResource(
        name="badges",
        path="badges",
        owners=("Project", "Group"),
        fields=("name", "kind", "link_url", "image_url"),
        personal_fields={},
    ),
]
