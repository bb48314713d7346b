-- One row for each row of `commits`. signature_matches.sql has the rules.
SELECT commits.id AS commit_id, contributor_id, user_id, match_method, _area, _area_path
FROM commits
JOIN signature_matches ON name = coalesce(author_name, '') AND address = coalesce(author_email, '')
