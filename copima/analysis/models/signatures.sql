-- Each pair of author name and address in a project's commits, with the user that a no-reply address names. Such an
-- address is ID-USERNAME@users.noreply.HOST (lib/gitlab/private_commit_email.rb). A pseudonymized address has no parts,
-- so that commit has them as fields.
WITH pairs AS (
    SELECT
        _area,
        coalesce(author_name, '') AS name,
        coalesce(author_email, '') AS address,
        max(_extra) FILTER (contains(_extra, '"author_email_user_id"')) AS fields
    FROM commits
    GROUP BY ALL
)

SELECT
    _area,
    name,
    address,
    coalesce(fields ->> 'author_email_user_id', regexp_extract(address, '^(\d+)-[^@]+@.*noreply', 1)) AS no_reply_id,
    coalesce(fields ->> 'author_email_username', regexp_extract(address, '^\d+-([^@]+)@.*noreply', 1)) AS no_reply_username
FROM pairs
