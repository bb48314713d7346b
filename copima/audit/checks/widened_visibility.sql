-- Groups and projects that are more visible than at --since, or else at the first crawl, and projects whose issues or
-- merge requests are no longer restricted to members.
WITH areas AS (FROM groups UNION ALL BY NAME FROM projects),

changes AS (
    SELECT
        areas._area, areas._area_path,
        if(
            list_position(['private', 'internal', 'public'], areas.visibility)
            > list_position(['private', 'internal', 'public'], earlier.visibility),
            'from ' || earlier.visibility || ' to ' || areas.visibility,
            NULL
        ) AS area_change,
        areas.visibility != 'private' AND areas.issuesAccessLevel.stringValue = 'ENABLED'
            AND earlier.issuesAccessLevel.stringValue != 'ENABLED' AS opens_issues,
        areas.visibility != 'private' AND areas.mergeRequestsAccessLevel.stringValue = 'ENABLED'
            AND earlier.mergeRequestsAccessLevel.stringValue != 'ENABLED' AS opens_merge_requests
    FROM areas
    JOIN earlier_areas AS earlier USING (id)
)

SELECT
    _area, _area_path,
    concat_ws(
        '; ',
        area_change,
        if(opens_issues, 'issues are now open to non-members', NULL),
        if(opens_merge_requests, 'merge requests are now open to non-members', NULL)
    ) AS detail
FROM changes
WHERE area_change NOTNULL OR opens_issues OR opens_merge_requests
