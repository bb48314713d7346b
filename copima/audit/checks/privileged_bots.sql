-- Bots that are a Maintainer or an Owner. GitLab creates one for each service account, group token and project token.
SELECT
    user_id, _area, _area_path,
    get_role_name(access_level) || ' (' || grant_type || ') here' || describe_others(area_count) AS detail
FROM list_privileged_grants('effective_access')
JOIN (SELECT id AS user_id FROM users WHERE bot AND can_sign_in(state)) USING (user_id)
