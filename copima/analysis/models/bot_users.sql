-- A view of its own, so that a change to another user does not invalidate the views that need only the bots.
SELECT id FROM users WHERE bot
