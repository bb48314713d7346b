-- One row for each source, type and target. These are issues, merge requests, commits and pipelines.
WITH threads AS MATERIALIZED (
    SELECT id, _area, '#' AS sigil, iid::VARCHAR AS number FROM issues
    UNION ALL
    SELECT id, _area, '!', iid::VARCHAR FROM merge_requests
),

project_names AS (
    SELECT id, lower(fullPath) AS name FROM projects
    UNION ALL
    SELECT id, lower(webUrl) FROM projects
),

-- A path without a slash names a project in the same namespace.
located_references AS (
    SELECT reference.*, if(reference.path = '', reference._area, project_names.id) AS other_area
    FROM text_references AS reference
    JOIN projects ON projects.id = reference._area
    LEFT JOIN project_names ON project_names.name = lower(
        if(contains(reference.path, '/'), '', regexp_replace(projects.fullPath, '[^/]*$', '')) || reference.path
    )
),

resolved_references AS (
    SELECT reference.*, if(reference.sigil = '@', reference.number, threads.id) AS other_id
    FROM located_references AS reference
    LEFT JOIN threads
        ON threads._area = other_area AND threads.sigil = reference.sigil AND threads.number = reference.number
),

-- The area of a commit is given here, because its SHA does not determine one.
links (source_id, source_area, type, target_id, target_area, evidence) AS (
    SELECT record_id, _area, type, other_id, other_area, evidence FROM resolved_references WHERE is_outgoing
    UNION ALL
    SELECT other_id, other_area, type, record_id, _area, evidence FROM resolved_references WHERE NOT is_outgoing
    UNION ALL
    SELECT mergeRequest.id, NULL, 'closes', _parent, _area, 'closing_merge_requests' FROM closing_merge_requests
    UNION ALL
    SELECT coalesce(source_merge_request_id, source_commit), if(source_commit NOTNULL, _area, NULL), 'closes', _parent,
        _area, 'state_events'
    FROM state_events
    WHERE state = 'closed'
    UNION ALL
    SELECT id, _area, 'moved_to', movedTo.id, NULL, 'issues' FROM issues
    UNION ALL
    SELECT parent.id, NULL, 'contains', id, _area, 'issues' FROM issues WHERE parent.id IN (SELECT id FROM threads)
    UNION ALL
    SELECT _parent, _area, 'contains', id, NULL, 'issue_children' FROM issue_children
    UNION ALL
    SELECT _parent, _area, linkType, workItem.id, NULL, 'issue_links' FROM issue_links WHERE linkType != 'is_blocked_by'
    UNION ALL
    SELECT workItem.id, NULL, 'blocks', _parent, _area, 'issue_links' FROM issue_links WHERE linkType = 'is_blocked_by'
    UNION ALL
    SELECT _parent, _area, 'contains', sha, _area, 'merge_request_commits' FROM merge_request_commits
    UNION ALL
    -- The head of a merge request without commits is its base.
    SELECT id, _area, 'contains', nullif(diffHeadSha, diffRefs.baseSha), _area, 'merge_requests' FROM merge_requests
    UNION ALL
    SELECT id, _area, 'merged_as', mergeCommitSha, _area, 'merge_requests' FROM merge_requests
    UNION ALL
    SELECT headPipeline.id, NULL, 'ran_for', id, _area, 'merge_requests' FROM merge_requests
    UNION ALL
    SELECT id, _area, 'ran_for', sha, _area, 'pipelines' FROM pipelines
    UNION ALL
    SELECT pipelines.id, pipelines._area, 'ran_for', coalesce(mergeRequest.id, threads.id), NULL, 'pipelines'
    FROM pipelines
    LEFT JOIN threads
        ON threads._area = pipelines._area
        AND threads.sigil || threads.number = '!' || regexp_extract(ref, '^refs/merge-requests/(\d+)/', 1)
),

areas AS MATERIALIZED (
    SELECT id, _area FROM threads UNION ALL SELECT id, _area FROM pipelines
),

located_links AS (
    SELECT links.* REPLACE (
        if(source_id ^@ 'gid:', source._area, source_area) AS source_area,
        if(target_id ^@ 'gid:', target._area, target_area) AS target_area
    )
    FROM links
    LEFT JOIN areas AS source ON source.id = source_id
    LEFT JOIN areas AS target ON target.id = target_id
    WHERE source_id NOTNULL AND target_id NOTNULL
)

SELECT
    get_object_type(source_id) AS source_type,
    source_id,
    type,
    get_object_type(target_id) AS target_type,
    target_id,
    source_area,
    target_area,
    -- GitLab's own data takes precedence over text.
    arg_min(evidence, (evidence = 'closing_pattern', evidence = 'system_note', evidence)) AS evidence,
    coalesce(source_area, target_area) AS _area
FROM located_links
WHERE source_type NOTNULL AND target_type NOTNULL
GROUP BY source_id, source_area, type, target_id, target_area
