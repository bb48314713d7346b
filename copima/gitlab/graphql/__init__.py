"""The GraphQL transport: it batches tasks into queries, paginates lists, and recovers from partial failures."""
