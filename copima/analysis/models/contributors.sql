-- One row for each user, and one for each commit author who matches no user.
WITH identities AS (
    SELECT id AS contributor_id, id AS user_id, name, publicEmail AS address FROM users
    UNION ALL
    SELECT contributor_id, user_id, name, address FROM signature_matches WHERE contributor_id NOTNULL
),

people AS (
    SELECT
        contributor_id,
        min(user_id) AS user_id,
        coalesce(list_sort(list(DISTINCT name) FILTER (name != '')), []) AS names,
        coalesce(list_sort(list(DISTINCT address) FILTER (address != '')), []) AS addresses
    FROM identities
    GROUP BY contributor_id
)

SELECT contributor_id, user_id, users.username, names, addresses, users.bot AS is_bot
FROM people
LEFT JOIN users ON users.id = people.user_id
