-- Merge requests that were merged, after --since if that is given, with no approval but their author's.
SELECT
    _area, _area_path, author.id AS user_id, id AS record_id,
    concat(
        '!', iid, ' was merged', ' on ' || format_date(mergedAt), ' by ' || mergeUser.username,
        if(len(approvedBy) = 0, ' with no approval', ' with only its author''s approval')
    ) AS detail
FROM merge_requests
WHERE state = 'merged'
    AND len(list_filter(approvedBy, lambda approver: approver.id IS DISTINCT FROM author.id)) = 0
    -- An imported merge request can lack the time of its merge.
    AND coalesce(coalesce(mergedAt, updatedAt) >= getvariable('since'), true)
