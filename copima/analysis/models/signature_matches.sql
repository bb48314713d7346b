-- The contributor of each pair of author name and address. It compares values only for equality, so that pseudonyms
-- give the same result.
WITH distinct_signatures AS (
    SELECT name, address, normalize_identity(name) AS name_key, normalize_identity(address) AS address_key
    FROM (SELECT DISTINCT name, address FROM signatures)
),

linked_addresses AS (
    SELECT DISTINCT normalize_identity(authorEmail) AS address_key, author.id AS user_id
    FROM (SELECT DISTINCT authorEmail, author FROM merge_request_commits WHERE author.id NOTNULL)
),

candidates AS (
    -- The id alone may be that of a user on another instance.
    SELECT DISTINCT signatures.name, address, users.id AS user_id, 1 AS rank, 'no_reply_address' AS method
    FROM signatures
    JOIN users ON users.id = 'gid://gitlab/User/' || no_reply_id AND lower(users.username) = lower(no_reply_username)
    UNION ALL
    SELECT signature.name, address, users.id, 2, 'public_address'
    FROM distinct_signatures AS signature
    JOIN users ON normalize_identity(users.publicEmail) = address_key
    UNION ALL
    SELECT name, address, user_id, 3, 'gitlab_link'
    FROM distinct_signatures
    JOIN linked_addresses USING (address_key)
    UNION ALL
    SELECT signature.name, address, users.id, 4, 'unique_name'
    FROM distinct_signatures AS signature
    JOIN users ON normalize_identity(users.name) = name_key
),

-- The address decides, and the name only if the address matches no user. Two candidates are no match.
matches AS (
    SELECT name, address, min(user_id) AS user_id, arg_min(method, rank) AS method, count(DISTINCT user_id) AS user_count
    FROM (FROM candidates QUALIFY rank < 4 OR min(rank) OVER (PARTITION BY name, address) = 4)
    GROUP BY name, address
)

SELECT
    name,
    address,
    if(user_count = 1, matches.user_id, NULL) AS user_id,
    coalesce(if(user_count = 1, matches.user_id, NULL), 'address:' || address_key, 'name:' || name_key) AS contributor_id,
    CASE WHEN user_count = 1 THEN method WHEN user_count > 1 THEN 'ambiguous' ELSE 'unmatched' END AS match_method
FROM distinct_signatures
LEFT JOIN matches USING (name, address)
