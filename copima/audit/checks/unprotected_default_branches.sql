-- Projects that are not archived, and whose default branch no rule protects.
-- A sync lists the branches only of active projects, and the rules of all, so the rules decide where they were fetched.
WITH default_branches AS (
    SELECT _area, _area_path, repository.rootRef AS name
    FROM projects
    WHERE archived IS NOT true AND repository.empty IS NOT true AND repository.rootRef NOTNULL
),

-- In a rule, * matches any characters, and letter case matters (app/models/ref_matcher.rb).
rules AS (SELECT _area, replace(regexp_escape(name), '\*', '.*') AS pattern FROM protected_branches)

SELECT _area, _area_path, name AS record_id, 'the default branch ' || name || ' is not protected' AS detail
FROM default_branches AS branch
WHERE if(
    _area IN (SELECT _area FROM projects_with_rules),
    NOT EXISTS (FROM rules WHERE rules._area = branch._area AND regexp_full_match(branch.name, pattern)),
    EXISTS (FROM branches WHERE branches._area = branch._area AND branches.name = branch.name AND NOT protected)
)
