-- One row for each merge request.
WITH requests AS (
    SELECT *, CASE state WHEN 'merged' THEN mergedAt WHEN 'closed' THEN closedAt END AS ended_at FROM merge_requests
),

-- GitLab writes an approval's note in a background job, so it can be dated after the merge that it allowed.
-- A comment on one of the commits can be older than the merge request, and is no review of it.
reviews_and_pushes AS (
    SELECT
        requests.id, requests._area, event.event_number, event.actor_id, event.type,
        least(event.timestamp, ended_at) AS timestamp
    FROM timeline_events AS event
    JOIN requests ON requests.id = event.thread_id AND requests._area = event._area
    WHERE event.timestamp >= requests.createdAt
        AND (ended_at ISNULL OR epoch(event.timestamp) <= epoch(ended_at) + if(event.type = 'approved', 600, 0))
        AND (
            event.type = 'pushed'
            OR event.type IN ('commented', 'approved', 'changes_requested', 'reviewed')
            AND event.actor_id IS DISTINCT FROM requests.author.id
            AND event.actor_id NOT IN (FROM bot_users SELECT id)
            AND event.actor_id NOTNULL
        )
),

-- A round begins with the first review, and with the first review after each push.
reviews AS (
    SELECT
        id, _area,
        min(timestamp) AS first_review_at,
        min(timestamp) FILTER (type = 'approved') AS first_approval_at,
        count(*) FILTER (previous_type = 'pushed') AS round_count,
        count(*) FILTER (type = 'commented') AS comment_count,
        list(DISTINCT actor_id) AS actor_ids
    FROM (
        SELECT *, lag(type, 1, 'pushed') OVER (PARTITION BY _area, id ORDER BY event_number) AS previous_type
        FROM reviews_and_pushes
    )
    WHERE type != 'pushed'
    GROUP BY id, _area
),

approvals AS (
    SELECT id, _area, list(approver.id) AS approver_ids
    FROM (SELECT id, _area, author, unnest(approvedBy) AS approver FROM requests)
    WHERE approver.id IS DISTINCT FROM author.id AND approver.id NOT IN (FROM bot_users SELECT id)
    GROUP BY id, _area
),

file_sizes AS (
    SELECT _parent AS id, _area, count(*) AS file_count, sum(additions) AS additions, sum(deletions) AS deletions
    FROM merge_request_files
    GROUP BY ALL
),

commit_counts AS (
    SELECT _parent AS id, _area, count(*) AS commit_count FROM merge_request_commits GROUP BY ALL
),

-- A merge commit's difference from its first parent is the merge request's, unless it has merged several at once.
merge_commits AS (
    SELECT requests.id, requests._area, commits.stats
    FROM requests
    JOIN commits ON commits.id = requests.mergeCommitSha AND commits._area = requests._area
    QUALIFY count(*) OVER (PARTITION BY commits._area, commits.id) = 1
)

SELECT
    id AS merge_request_id,
    author.id AS author_id,
    state,
    createdAt AS created_at,
    first_review_at,
    first_approval_at,
    mergedAt AS merged_at,
    compute_seconds(createdAt, first_review_at) AS seconds_to_first_review,
    compute_seconds(createdAt, mergedAt) AS seconds_to_merge,
    list_sort(list_distinct(list_concat(actor_ids, approver_ids, []))) AS reviewer_ids,
    len(reviewer_ids) AS reviewer_count,
    coalesce(len(approver_ids), 0) AS approval_count,
    coalesce(comment_count, 0) AS review_comment_count,
    coalesce(round_count, least(approval_count, 1)) AS review_round_count,
    coalesce(file_sizes.additions, stats.additions)::BIGINT AS additions,
    coalesce(file_sizes.deletions, stats.deletions)::BIGINT AS deletions,
    file_count,
    commit_count,
    _area,
    _area_path
FROM requests
LEFT JOIN reviews USING (id, _area)
LEFT JOIN approvals USING (id, _area)
LEFT JOIN file_sizes USING (id, _area)
LEFT JOIN commit_counts USING (id, _area)
LEFT JOIN merge_commits USING (id, _area)
