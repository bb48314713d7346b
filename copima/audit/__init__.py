"""`copima audit`: the standard checks of an access review, each a SQL file in checks/."""
