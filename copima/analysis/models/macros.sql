-- The 7 of gid://gitlab/Issue/7.
CREATE OR REPLACE MACRO parse_numeric_id(global_id) AS try_cast(split_part(global_id, '/', -1) AS BIGINT);

-- A name or an address, without the differences that pseudonyms ignore too: letter case and surrounding white space.
CREATE OR REPLACE MACRO normalize_identity(text) AS nullif(
    CASE WHEN strlen(text) = length(text) THEN lower(trim(text, E' \t\r\n'))
    ELSE array_to_string(
        [fold_character(c) FOR c IN string_split(regexp_replace(text, '^[\s\pZ]+|[\s\pZ]+$', '', 'g'), '')], ''
    ) END,
    ''
);

CREATE OR REPLACE MACRO compute_seconds(start_time, end_time) AS round(epoch(end_time) - epoch(start_time), 3);

CREATE OR REPLACE MACRO get_object_type(id) AS CASE split_part(id, '/', 4)
    WHEN 'Issue' THEN 'issue'
    WHEN 'MergeRequest' THEN 'merge_request'
    WHEN 'Ci::Pipeline' THEN 'pipeline'
    WHEN '' THEN 'commit'
END;
