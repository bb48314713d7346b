-- Users whose role in an area is higher than at --since, or else at the first crawl, by whatever cause: a membership,
-- a share or a transfer. A change is reported for the topmost area that has it. An area that is new is skipped.
WITH current_roles AS (
    SELECT _area, user_id, max(access_level) AS new_level, arg_max(grant_type, access_level) AS grant_type
    FROM effective_access
    GROUP BY ALL
),

earlier_roles AS (SELECT _area, user_id, max(access_level) AS old_level FROM earlier_effective_access GROUP BY ALL),

changes AS (
    SELECT *
    FROM current_roles
    LEFT JOIN earlier_roles USING (_area, user_id)
    JOIN area_tree USING (_area)
    WHERE new_level > coalesce(old_level, 0) AND _area IN (SELECT id FROM earlier_areas)
)

SELECT
    _area, _area_path, user_id,
    concat('from ', get_role_name(old_level), ' to ', get_role_name(new_level), ' (', grant_type, ')') AS detail
FROM changes
WHERE NOT EXISTS (
    FROM changes AS above
    WHERE above._area = changes.parent_id AND above.user_id = changes.user_id AND above.new_level = changes.new_level
)
