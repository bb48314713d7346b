-- Accounts of people who can sign in and have a role or are administrators, with no activity for --dormant-days.
-- The days are counted back from the time when the users were fetched, so an old mirror makes nobody dormant.
WITH roles AS (
    SELECT
        user_id, max(access_level) AS access_level, count(DISTINCT _area) AS area_count,
        first((_area, _area_path) ORDER BY access_level DESC, length(_area_path), _area_path) AS area
    FROM effective_access
    GROUP BY user_id
),

accounts AS (
    SELECT *, greatest(lastActivityOn, lastSignInAt::DATE) AS last_active_on
    FROM users
    WHERE can_sign_in(state) AND is_person(human, bot, username) AND twoFactorEnabled NOTNULL
)

SELECT
    id AS user_id, area[1] AS _area, area[2] AS _area_path,
    concat_ws(
        '; ',
        coalesce('last active on ' || last_active_on, 'never active'),
        if(isAdmin, 'administrator', NULL),
        if(user_id NOTNULL, get_role_name(access_level) || ' here' || replace(describe_others(area_count), 'and', 'and a role in'), NULL)
    ) AS detail
FROM accounts
LEFT JOIN roles ON user_id = id
WHERE (user_id NOTNULL OR isAdmin)
    AND greatest(last_active_on, createdAt::DATE) < getvariable('users_fetched_at')::DATE - getvariable('dormant_days')
