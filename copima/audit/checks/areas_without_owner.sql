-- Groups and projects in which no active person is an Owner through a grant that has not expired.
-- An area is skipped if the mirror lacks some of its grants, since one of those could be an Owner's.
WITH owners AS (
    SELECT
        grants._area,
        count(DISTINCT user_id) AS owner_count,
        bool_or(state = 'active' AND is_person(human, bot, username) AND coalesce(expires_at > getvariable('now'), true)) AS has_active
    FROM effective_access AS grants
    LEFT JOIN users ON users.id = user_id
    WHERE access_level >= 50
    GROUP BY ALL
)

SELECT
    _area, _area_path,
    if(owner_count ISNULL, 'no Owner', 'each Owner is blocked, deactivated, expired or a bot') AS detail
FROM area_tree
LEFT JOIN owners USING (_area)
WHERE has_active IS NOT true AND _area NOT IN (SELECT _area FROM areas_with_missing_grants)
