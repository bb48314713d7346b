"""Loads the views of a mirror into a database or into object storage, with dlt."""

import os

# dlt reads these when it is imported. It would report each run to its vendor, and log the errors that copima prints.
os.environ["RUNTIME__DLTHUB_TELEMETRY"] = "false"
os.environ.setdefault("RUNTIME__LOG_LEVEL", "CRITICAL")
