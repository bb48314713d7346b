-- Each area with itself and with each of its ancestors. The last ancestor can be one that the mirror lacks.
WITH RECURSIVE lineage AS (
    SELECT _area, _area AS ancestor_id FROM area_tree
    UNION
    SELECT lineage._area, parent_id FROM lineage JOIN area_tree ON area_tree._area = ancestor_id WHERE parent_id NOTNULL
)

FROM lineage
