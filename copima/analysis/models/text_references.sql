-- The references in system notes, merge requests and commit messages, as they are written: an optional project path,
-- a sigil (# for an issue, ! for a merge request, @ for a commit), and a number or a SHA.
WITH note_references AS (
    SELECT
        _area, _parent AS record_id, createdAt, parse_numeric_id(id) AS note_number,
        regexp_extract(
            body,
            '^(mentioned in|closed via|moved to|moved from|marked this [a-z ]+ as a duplicate of|added|removed child)'
            || '[a-z ]*? (?:([\w./-]+)?([#!@]))?([0-9a-f]{40,64}|\d+)( as child [a-z ]+)?$',
            ['verb', 'path', 'sigil', 'number', 'suffix']
        ) AS part
    FROM notes
    WHERE system
),

-- GitLab's default closing pattern (config/initializers/1_settings.rb). A merge request closes issues only if it
-- targets the default branch.
texts AS (
    SELECT request._area, request.id AS record_id, concat_ws(E'\n', request.title, request.description) AS text
    FROM merge_requests AS request
    JOIN projects ON projects.id = request._area
    WHERE request.targetBranch = coalesce(projects.repository.rootRef, request.targetBranch)
    UNION ALL
    SELECT _area, id, message FROM commits
),

closing_clauses AS (
    SELECT _area, record_id, unnest(regexp_extract_all(
        text,
        '\b(?:[Cc]los(?:e[sd]?|ing)|[Ff]ix(?:e[sd]|ing)?|[Rr]esolv(?:e[sd]?|ing)|[Ii]mplement(?:s|ed|ing)?):? +'
        || '((?:(?:issues? +)?(?:[\w./-]*#|https?://\S+?/(?:issues|work_items)/)\d+\b(?: *,? +and +| *,? *)?)+)',
        1
    )) AS clause
    FROM texts
    WHERE contains(text, '#') OR contains(text, '://')
),

closed_issues AS (
    SELECT _area, record_id, regexp_extract(
        reference, '^(?:(https?://\S+?)(?:/-)?/(?:issues|work_items)/|([\w./-]*)#)(\d+)$', ['url', 'path', 'number']
    ) AS part
    FROM (
        SELECT *, unnest(regexp_extract_all(clause, '(?:https?://\S+?/(?:issues|work_items)/|[\w./-]*#)\d+')) AS reference
        FROM closing_clauses
    )
)

-- `is_outgoing` means that the record is the source, and the reference the target.
SELECT
    _area, record_id,
    CASE
        WHEN part.verb = 'mentioned in' THEN 'mentions'
        WHEN part.verb = 'closed via' THEN 'closes'
        WHEN part.verb ^@ 'moved' THEN 'moved_to'
        WHEN part.verb ^@ 'marked' THEN 'duplicates'
        ELSE 'contains'
    END AS type,
    part.verb NOT IN ('mentioned in', 'closed via', 'moved from') AS is_outgoing,
    part.path AS path, coalesce(nullif(part.sigil, ''), '@') AS sigil, part.number AS number,
    'system_note' AS evidence
FROM note_references
WHERE part.verb != '' AND (part.verb != 'added' OR part.suffix != '') AND (part.sigil != '' OR len(part.number) >= 40)
GROUP BY ALL
HAVING arg_max(part.verb, note_number) != 'removed child'
UNION ALL
SELECT DISTINCT _area, record_id, 'closes', true, part.url || part.path, '#', part.number, 'closing_pattern'
FROM closed_issues
