-- External users who can sign in and are a Maintainer or an Owner.
SELECT
    user_id, _area, _area_path,
    get_role_name(access_level) || ' (' || grant_type || ') here' || describe_others(area_count) AS detail
FROM list_privileged_grants('effective_access')
JOIN (SELECT id AS user_id FROM users WHERE external AND is_person(human, bot, username) AND can_sign_in(state)) USING (user_id)
