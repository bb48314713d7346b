-- The macros and views that several checks share.
CREATE TEMP MACRO get_role_name(access_level) AS CASE access_level
    WHEN 10 THEN 'Guest'
    WHEN 15 THEN 'Planner'
    WHEN 20 THEN 'Reporter'
    WHEN 25 THEN 'Security Manager'
    WHEN 30 THEN 'Developer'
    WHEN 40 THEN 'Maintainer'
    WHEN 50 THEN 'Owner'
    ELSE coalesce('access level ' || access_level, 'no access')
END;

CREATE TEMP MACRO format_date(time) AS strftime(time, '%Y-%m-%d');

CREATE TEMP MACRO describe_expiry(expires_at) AS
    if(expires_at <= getvariable('now'), 'expired on ', 'expires on ') || format_date(expires_at);

CREATE TEMP MACRO describe_others(area_count) AS
    CASE area_count WHEN 1 THEN '' WHEN 2 THEN ' and 1 other area' ELSE ' and ' || (area_count - 1) || ' other areas' END;

-- A deactivated user becomes active by signing in. A blocked or banned one cannot sign in.
CREATE TEMP MACRO can_sign_in(state) AS state IN ('active', 'deactivated');

-- The ghost user and an import's placeholders are neither people nor bots. Older servers lack the field `human`.
CREATE TEMP MACRO is_person(human, bot, username) AS coalesce(human, bot IS NOT true AND username != 'ghost');

-- A grant of Maintainer or above, once for the topmost area that has it, and not for each area below that.
CREATE TEMP MACRO list_privileged_grants(grants) AS TABLE
    SELECT
        user_id, max(access_level) AS access_level, arg_max(grant_type, access_level) AS grant_type, _area, _area_path,
        max(area_count) AS area_count
    FROM (
        SELECT *, count(*) OVER grant_scope AS area_count, min(length(_area_path)) OVER grant_scope AS min_length
        FROM query_table(grants)
        WHERE access_level >= 40
        WINDOW grant_scope AS (
            PARTITION BY user_id, coalesce(member_id, _area), sharing_area, invited_group, intermediate_group
        )
    )
    WHERE length(_area_path) = min_length
    GROUP BY user_id, _area, _area_path;
