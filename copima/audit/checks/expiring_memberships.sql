-- Memberships and shares that have expired, or will within --expiry-days. GitLab removes an expired one within a day.
WITH grants AS (
    -- With --inherited-members, a membership is also in the lists of the areas below its own.
    SELECT
        _area, _area_path, "user".id AS user_id, id AS record_id, expiresAt AS expires_at,
        if("user".id ISNULL, 'invitation', 'membership') || ' as ' || get_role_name(accessLevel.integerValue) AS name
    FROM members
    QUALIFY row_number() OVER (
        PARTITION BY id ORDER BY "group".id IS DISTINCT FROM _area, length(_area_path), _area_path
    ) = 1
    UNION ALL
    SELECT
        _area, _area_path, NULL, group_id, expires_at,
        concat('share with ', group_full_path, ' as ', get_role_name(group_access_level))
    FROM shares
)

SELECT _area, _area_path, user_id, record_id, name || ' ' || describe_expiry(expires_at) AS detail
FROM grants
WHERE expires_at <= getvariable('now') + to_days(getvariable('expiry_days'))
