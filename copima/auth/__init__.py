"""Selection, storage, OAuth2 sign-in and refresh of credentials."""
