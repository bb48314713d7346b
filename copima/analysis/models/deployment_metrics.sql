-- One row for each deployment to production that has succeeded or failed.
WITH RECURSIVE finished AS MATERIALIZED (
    SELECT
        deployments.id, deployments._area, deployments._area_path, environment_id, sha, status,
        environment ->> 'name' AS environment,
        coalesce(try_cast(deployable ->> 'finished_at' AS TIMESTAMPTZ), deployments.updated_at) AS finished_at,
        row_number() OVER (
            PARTITION BY deployments._area, environment_id ORDER BY finished_at, try_cast(deployments.id AS BIGINT)
        ) AS number
    FROM deployments
    LEFT JOIN environments ON environments.id = environment_id AND environments._area = deployments._area
    WHERE status IN ('success', 'failed')
        AND coalesce(
            tier = 'production', regexp_matches(deployments.environment ->> 'name', '(?i)^(prod|production|prd|live)\b')
        )
),

successful AS MATERIALIZED (
    SELECT
        *,
        lead(finished_at) OVER in_order AS replaced_at,
        lead(sha) OVER in_order AS next_sha,
        row_number() OVER in_order = 1 AS is_first
    FROM finished
    WHERE status = 'success'
    WINDOW in_order AS (PARTITION BY _area, environment_id ORDER BY number)
),

parents AS MATERIALIZED (
    SELECT _area, id AS sha, unnest(parent_ids) AS parent_sha FROM commits WHERE _area IN (SELECT _area FROM successful)
),

-- For each commit, the number of the first successful deployment that contains it. Each step passes the numbers on
-- to the parents, until none gets a lower one.
shipped (_area, environment_id, sha, number) USING KEY (_area, environment_id, sha) AS (
    SELECT _area, environment_id, sha, min(number) FROM successful GROUP BY ALL
    UNION ALL
    SELECT child._area, child.environment_id, parent_sha, min(child.number)
    FROM shipped AS child
    JOIN parents USING (_area, sha)
    LEFT JOIN recurring.shipped AS known
        ON known._area = child._area AND known.environment_id = child.environment_id AND known.sha = parent_sha
    WHERE known.number ISNULL OR child.number < known.number
    GROUP BY ALL
),

-- The first deployment contains the whole history, which says nothing about lead times.
changes AS MATERIALIZED (
    SELECT successful.id, _area, shipped.sha, finished_at
    FROM shipped
    JOIN successful USING (_area, environment_id, number)
    WHERE NOT is_first
),

commit_times AS (
    SELECT changes.id, changes._area, count(*) AS commit_count,
        median(compute_seconds(authored_date, finished_at)) FILTER (len(parent_ids) < 2) AS commit_lead_time_seconds
    FROM changes
    JOIN commits ON commits.id = changes.sha AND commits._area = changes._area
    GROUP BY ALL
),

merge_times AS (
    SELECT changes.id, changes._area, count(*) AS merge_request_count,
        median(greatest(0, compute_seconds(mergedAt, finished_at))) AS lead_time_seconds
    FROM changes
    JOIN merge_requests AS request
        ON coalesce(request.mergeCommitSha, request.diffHeadSha) = changes.sha AND request._area = changes._area
    WHERE mergedAt NOTNULL
    GROUP BY ALL
),

-- An incident counts against the deployment that was live when it was opened.
incidents AS (
    SELECT successful.id, successful._area, count(*) AS incident_count,
        if(count(closedAt) = count(*), compute_seconds(min(createdAt), max(closedAt)), NULL) AS incident_seconds
    FROM successful
    JOIN issues
        ON issues._area = successful._area AND createdAt >= finished_at AND createdAt < coalesce(replaced_at, 'infinity')
    WHERE issues.type = 'INCIDENT' AND movedTo.id ISNULL
    GROUP BY ALL
),

-- The next deployment has returned to a commit that was shipped before this one's.
rollbacks AS (
    SELECT successful.id, successful._area, compute_seconds(finished_at, replaced_at) AS rollback_seconds
    FROM successful
    JOIN shipped AS own USING (_area, environment_id, sha)
    JOIN shipped AS next
        ON next._area = successful._area AND next.environment_id = successful.environment_id AND next.sha = next_sha
    WHERE next.number < own.number OR next.number = own.number AND next.sha != own.sha AND own.number = successful.number
),

recoveries AS (
    SELECT id, _area, compute_seconds(finished_at, min(if(status = 'success', finished_at, NULL)) OVER (
        PARTITION BY _area, environment_id ORDER BY number DESC
    )) AS retry_seconds
    FROM finished
    QUALIFY status = 'failed'
)

SELECT
    id AS deployment_id,
    environment_id,
    environment,
    sha,
    status,
    finished_at,
    lead_time_seconds,
    commit_lead_time_seconds,
    if(id IN (SELECT id FROM successful WHERE NOT is_first), coalesce(merge_request_count, 0), NULL) AS merge_request_count,
    if(id IN (SELECT id FROM successful WHERE NOT is_first), coalesce(commit_count, 0), NULL) AS commit_count,
    coalesce(incident_count, 0) AS incident_count,
    rollbacks.id NOTNULL AS is_rolled_back,
    status = 'failed' OR rollbacks.id NOTNULL OR incidents.id NOTNULL AS is_failure,
    if(incidents.id NOTNULL, incident_seconds, coalesce(rollback_seconds, retry_seconds)) AS seconds_to_restore,
    _area,
    _area_path
FROM finished
LEFT JOIN merge_times USING (id, _area)
LEFT JOIN commit_times USING (id, _area)
LEFT JOIN incidents USING (id, _area)
LEFT JOIN rollbacks USING (id, _area)
LEFT JOIN recoveries USING (id, _area)
