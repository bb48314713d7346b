-- Tokens and deploy keys that are not revoked and have expired, or will within --expiry-days.
WITH credentials AS (
    SELECT *, 'access token' AS type FROM access_tokens
    UNION ALL BY NAME
    -- An administrator's list of personal tokens also has those of the groups' and projects' bots.
    SELECT *, 'personal access token' AS type FROM personal_access_tokens WHERE id NOT IN (SELECT id FROM access_tokens)
    UNION ALL BY NAME SELECT *, 'deploy token' AS type FROM deploy_tokens
    UNION ALL BY NAME SELECT *, title AS name, 'deploy key' AS type FROM deploy_keys
)

SELECT
    _area, _area_path, user_id, id AS record_id,
    concat(
        type, ' "', name, '" ', describe_expiry(expires_at),
        '; scopes ' || array_to_string(scopes, ', '),
        '; last used on ' || format_date(last_used_at)
    ) AS detail
FROM credentials
WHERE revoked IS NOT true AND expires_at <= getvariable('now') + to_days(getvariable('expiry_days'))
