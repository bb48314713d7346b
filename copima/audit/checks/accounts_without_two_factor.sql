-- Accounts of people who can sign in and have no two-factor authentication in GitLab. An identity provider can have
-- its own, which GitLab does not know of, so the providers are named.
SELECT
    id AS user_id,
    concat_ws(
        '; ',
        'no two-factor authentication',
        if(isAdmin, 'administrator', NULL),
        'linked to ' || nullif(array_to_string(identityProviders, ', '), '')
    ) AS detail
FROM users
WHERE NOT twoFactorEnabled AND can_sign_in(state) AND is_person(human, bot, username)
