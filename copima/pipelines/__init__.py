"""Item pipelines. A user's pipeline gets one item per record, and copima's get one ResponseBatch per response."""
