-- What decides access in a group's or project's record. It is a view of its own, because most changes to those
-- records, and to users, then invalidate nothing.
SELECT
    id AS _area, fullPath AS _area_path, parent.id AS parent_id, coalesce(shareWithGroupLock, false) AS locks_sharing,
    false AS is_personal, NULL::VARCHAR AS owner_id
FROM groups
UNION ALL
-- Only its owner can read a personal namespace, so it is identified by the path. No group can have a user's name.
SELECT
    projects.id, fullPath, "group".id, false, "group".id ISNULL,
    if("group".id ISNULL, users.id, NULL)
FROM projects
LEFT JOIN users ON lower(users.username) = lower(split_part(fullPath, '/', 1))
-- A mirror can still hold an earlier user of the name.
QUALIFY row_number() OVER (PARTITION BY projects.id ORDER BY users.createdAt DESC, users.id) = 1
