-- For each area, the areas whose members and shares decide who has access to it.
WITH group_sources AS (
    SELECT _area, ancestor_id AS source_area, false AS is_invited FROM area_lineage
    UNION
    SELECT area_lineage._area, group_id, true
    FROM area_lineage
    JOIN shares ON shares._area = ancestor_id
    WHERE ancestor_id LIKE '%/Group/%'
)

FROM group_sources
UNION
SELECT shares._area, coalesce(source_area, group_id), true
FROM shares
JOIN area_tree AS project USING (_area)
LEFT JOIN area_tree AS parent ON parent._area = project.parent_id
LEFT JOIN group_sources ON group_sources._area = group_id
WHERE shares._area LIKE '%/Project/%' AND parent.locks_sharing IS NOT true
