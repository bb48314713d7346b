-- One row for each area, user and grant. A user's role in an area is the highest of their rows.
-- The rules are those of lib/gitlab/project_authorizations.rb and doc/user/project/members/sharing_projects_groups.md.
WITH member_rows AS (
    SELECT
        members._area, id AS member_id, "user".id AS user_id, accessLevel.integerValue AS access_level,
        expiresAt AS expires_at, "group".id AS group_id, "group".fullPath AS group_path, parent_id
    FROM members
    JOIN area_tree USING (_area)
    -- Minimal Access, which is 5, gives no role anywhere.
    WHERE "user".id NOTNULL AND accessLevel.integerValue > 5
),

-- With --inherited-members, an area's list also has the memberships of other areas. A group's row names its source,
-- unless the account cannot read that group, or the row was stored by a release that did not request it.
classified_rows AS (
    SELECT
        *,
        CASE
            WHEN _area LIKE '%/Project/%' THEN member_id LIKE '%/ProjectMember/%'
            WHEN count(group_id) OVER (PARTITION BY _area) > 0 THEN group_id IS NOT DISTINCT FROM _area
            ELSE NOT EXISTS (FROM member_rows AS other WHERE other.member_id = own.member_id AND other._area = own.parent_id)
        END AS is_direct
    FROM member_rows AS own
),

memberships AS (
    SELECT member_id, user_id, access_level, expires_at, _area AS source_area FROM classified_rows WHERE is_direct
),

-- A group that invites another admits only that group's direct members, so these shares are not transitive.
inheritable_grants AS (
    SELECT *, source_area AS granting_area FROM memberships
    UNION ALL BY NAME
    SELECT
        member_id, user_id, source_area,
        least(access_level, group_access_level) AS access_level,
        least(memberships.expires_at, shares.expires_at) AS expires_at,
        shares._area AS granting_area, shares._area AS sharing_area, group_id AS invited_group
    FROM shares
    JOIN memberships ON source_area = group_id
    WHERE shares._area LIKE '%/Group/%' AND group_access_level > 5
),

hierarchy_grants AS (
    SELECT
        _area, inheritable_grants.* EXCLUDE (granting_area),
        CASE WHEN sharing_area NOTNULL THEN 'shared' WHEN _area = source_area THEN 'direct' ELSE 'inherited' END AS grant_type
    FROM area_lineage
    JOIN inheritable_grants ON granting_area = ancestor_id
),

-- A project that invites a group admits everyone with a role in that group, also through the group's own shares.
-- The project's own group can forbid sharing, which suspends the shares that exist.
project_share_grants AS (
    SELECT
        shares._area, member_id, user_id, source_area, 'shared' AS grant_type,
        least(access_level, group_access_level) AS access_level,
        least(grants.expires_at, shares.expires_at) AS expires_at,
        shares._area AS sharing_area, group_id AS invited_group, grants.sharing_area AS intermediate_group
    FROM shares
    JOIN area_tree AS project USING (_area)
    LEFT JOIN area_tree AS parent ON parent._area = project.parent_id
    JOIN hierarchy_grants AS grants ON grants._area = group_id
    WHERE shares._area LIKE '%/Project/%' AND parent.locks_sharing IS NOT true
),

computed_grants AS MATERIALIZED (
    FROM hierarchy_grants
    UNION ALL BY NAME FROM project_share_grants
    UNION ALL BY NAME
    SELECT _area, owner_id AS user_id, 50 AS access_level, 'namespace_owner' AS grant_type, _area AS source_area
    FROM area_tree
    WHERE owner_id NOTNULL
),

-- What --inherited-members has stored and the rules do not explain, because the mirror lacks its source.
reported_grants AS (
    SELECT
        _area, member_id, user_id, access_level, expires_at, source.group_id AS source_area,
        CASE
            WHEN starts_with(_area_path, source.group_path || '/') THEN 'inherited'
            WHEN source.group_path NOTNULL THEN 'shared'
            ELSE 'indirect'
        END AS grant_type
    FROM classified_rows AS reported
    JOIN area_tree USING (_area)
    LEFT JOIN (
        SELECT member_id, max(group_id) AS group_id, max(group_path) AS group_path FROM member_rows GROUP BY ALL
    ) AS source USING (member_id)
    WHERE NOT is_direct AND NOT EXISTS (
        FROM computed_grants AS computed
        WHERE computed._area = reported._area AND computed.user_id = reported.user_id
            AND computed.access_level >= reported.access_level
    )
)

SELECT
    _area,
    _area_path,
    user_id,
    access_level::INTEGER AS access_level,
    grant_type,
    source_area,
    expires_at,
    member_id,
    sharing_area,
    invited_group,
    intermediate_group
FROM (FROM computed_grants UNION ALL BY NAME FROM reported_grants)
JOIN area_tree USING (_area)
