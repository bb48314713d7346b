-- One row for each area and cause that `effective_access` may lack grants for, apart from the gaps of its inputs.
WITH causes AS (
    SELECT _area, if(is_invited, 'invited_group', 'ancestor') AS reason, source_area AS missing_id
    FROM access_sources
    WHERE source_area NOT IN (SELECT _area FROM area_tree)
    UNION SELECT _area, 'namespace_owner', NULL FROM area_tree WHERE is_personal AND owner_id ISNULL
    UNION SELECT _area, 'member_without_user', id FROM members WHERE "user".id ISNULL
)

SELECT _area, _area_path, reason, missing_id FROM causes JOIN area_tree USING (_area)
