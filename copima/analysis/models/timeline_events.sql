-- One row for each event on an issue or a merge request.
WITH threads AS (
    SELECT id, 'issue' AS thread_type, createdAt, closedAt, author, movedTo.id NOTNULL AS is_moved, _area, _area_path
    FROM issues
    UNION ALL
    SELECT id, 'merge_request', createdAt, closedAt, author, false, _area, _area_path
    FROM merge_requests
),

-- The text comes first, because older mirrors lack the action, and one action covers both adding and removing. The
-- action covers a text that is translated or reworded (app/services/system_notes/).
note_events AS (
    SELECT
        _area, _parent AS thread_id, createdAt AS timestamp, author AS actor, 'notes' AS source, id AS source_id,
        if(system, split_part(body, E'\n', 1), NULL) AS detail,
        CASE
            WHEN system IS NOT TRUE THEN 'commented'
            WHEN detail ^@ 'mentioned in ' THEN 'mentioned'
            WHEN detail ^@ 'approved this merge request' THEN 'approved'
            WHEN detail ^@ 'unapproved this merge request' THEN 'unapproved'
            WHEN detail ^@ 'requested changes' THEN 'changes_requested'
            WHEN detail ^@ 'left review comments' THEN 'reviewed'
            WHEN detail ^@ 'requested review from ' THEN 'review_requested'
            WHEN detail ^@ 'removed review request for ' THEN 'review_request_removed'
            WHEN detail ^@ 'assigned to ' THEN 'assigned'
            WHEN detail ^@ 'unassigned ' OR detail ^@ 'removed assignee' THEN 'unassigned'
            WHEN detail ^@ 'moved to ' THEN 'moved_to'
            WHEN detail ^@ 'moved from ' THEN 'moved_from'
            WHEN detail ^@ 'changed the description' THEN 'description_changed'
            WHEN detail ^@ 'changed title from ' OR detail ^@ '<p>changed title from ' THEN 'title_changed'
            WHEN regexp_matches(detail, '^added \d+ (new )?commits?\b') THEN 'pushed'
            WHEN regexp_matches(detail, '^marked (this merge request )?as (a )?\*\*(draft|Work In Progress)')
                THEN 'marked_draft'
            WHEN regexp_matches(detail, '^(marked this merge request as \*\*ready|unmarked as a \*\*Work In Progress)')
                THEN 'marked_ready'
            WHEN regexp_matches(detail, '^marked this [a-z ]+ as a duplicate of ') THEN 'marked_duplicate'
            -- Current versions store the following as events of their own.
            WHEN regexp_matches(detail, '^(closed|merged|reopened)($| via )') THEN split_part(detail, ' ', 1)
            WHEN regexp_matches(detail, '^added ~.* labels?$') THEN 'labelled'
            WHEN regexp_matches(detail, '^removed ~.* labels?$') THEN 'unlabelled'
            WHEN detail ^@ 'changed milestone to ' THEN 'milestone_added'
            WHEN detail ^@ 'removed milestone' THEN 'milestone_removed'
            ELSE CASE systemNoteMetadata.action
                WHEN 'approved' THEN 'approved'
                WHEN 'unapproved' THEN 'unapproved'
                WHEN 'requested_changes' THEN 'changes_requested'
                WHEN 'reviewed' THEN 'reviewed'
                WHEN 'reviewer' THEN 'reviewers_changed'
                WHEN 'assignee' THEN 'assignees_changed'
                WHEN 'commit' THEN 'pushed'
                WHEN 'cross_reference' THEN 'mentioned'
                WHEN 'description' THEN 'description_changed'
                ELSE 'other'
            END
        END AS type
    FROM notes
),

recorded_events AS MATERIALIZED (
    FROM note_events
    UNION ALL BY NAME
    SELECT
        _area, _parent AS thread_id, created_at AS timestamp, "user" AS actor, 'state_events' AS source, id AS source_id,
        if(state = 'opened', 'reopened', state) AS type
    FROM state_events
    UNION ALL BY NAME
    SELECT
        _area, _parent AS thread_id, created_at AS timestamp, "user" AS actor, 'label_events' AS source, id AS source_id,
        if(action = 'remove', 'unlabelled', 'labelled') AS type, label ->> 'name' AS detail
    FROM label_events
    UNION ALL BY NAME
    SELECT
        _area, _parent AS thread_id, created_at AS timestamp, "user" AS actor, 'milestone_events' AS source,
        id AS source_id, if(action = 'remove', 'milestone_removed', 'milestone_added') AS type,
        milestone ->> 'title' AS detail
    FROM milestone_events
),

last_endings AS (
    SELECT thread_id, type, max(timestamp) AS timestamp
    FROM recorded_events
    WHERE type IN ('closed', 'merged')
    GROUP BY ALL
),

-- The events that a thread's own fields show, unless they are recorded already.
field_events AS (
    SELECT _area, id AS thread_id, createdAt AS timestamp, author AS actor, 'opened' AS type FROM threads
    UNION ALL BY NAME
    SELECT _area, id AS thread_id, closedAt AS timestamp, 'closed' AS type
    FROM threads
    ANTI JOIN last_endings AS ending
        ON ending.thread_id = id AND (ending.type = 'merged' OR epoch(ending.timestamp) > epoch(closedAt) - 60)
    WHERE closedAt NOTNULL
    UNION ALL BY NAME
    SELECT _area, id AS thread_id, mergedAt AS timestamp, mergeUser AS actor, 'merged' AS type
    FROM merge_requests
    ANTI JOIN last_endings AS ending ON ending.thread_id = id AND ending.type = 'merged'
    WHERE mergedAt NOTNULL
),

events AS (
    FROM recorded_events
    UNION ALL BY NAME
    SELECT *, if(contains(thread_id, '/MergeRequest/'), 'merge_requests', 'issues') AS source, thread_id AS source_id
    FROM field_events
)

SELECT
    thread_id,
    thread_type,
    -- GraphQL's times are whole seconds, so the ids order the notes within one.
    row_number() OVER (
        PARTITION BY threads._area, thread_id
        ORDER BY epoch_ms(timestamp) // 1000, type != 'opened', source != 'notes', parse_numeric_id(source_id), source, type
    ) AS event_number,
    timestamp,
    type,
    actor.id AS actor_id,
    actor.username AS actor,
    detail,
    is_moved OR bool_or(type = 'moved_to') OVER (PARTITION BY threads._area, thread_id) AS is_moved,
    source,
    source_id,
    threads._area,
    _area_path
FROM events
JOIN threads ON threads.id = events.thread_id AND threads._area = events._area
