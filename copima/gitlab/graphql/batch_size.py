"""The adaptive row limit per query. It grows while responses are fast, and shrinks well before the timeout."""

from msgspec import Struct, field

TARGET_SECONDS = 6.0  # GitLab aborts a query after 30
INITIAL_ROW_LIMIT, MIN_ROW_LIMIT, MAX_ROW_LIMIT = 600, 40, 3000
DEFAULT_LIST_LENGTH = 3


class BatchSizeState(Struct):
    row_limit: float = 0
    # By source: the rows per record, including nested ones, and the records in one uncounted list.
    rows_per_record: dict[str, float] = field(default_factory=dict)
    list_lengths: dict[str, float] = field(default_factory=dict)


class AdaptiveBatchSize:
    def __init__(self, saved_state: BatchSizeState | None = None) -> None:
        """Start from a reduced limit of `saved_state`, because the server may have become slower."""
        self.state = saved_state or BatchSizeState()
        self.state.row_limit = max(INITIAL_ROW_LIMIT, self.state.row_limit * 2 / 3)
        self._ceiling: float = MAX_ROW_LIMIT
        self.response_count, self.service_seconds = 0, 0.0
        # Decaying sums over this run's responses.
        self._recent_seconds, self._recent_row_count = 0.0, 0.0

    @property
    def row_limit(self) -> float:
        return self.state.row_limit

    @property
    def seconds_per_row(self) -> float:
        return self._recent_seconds / max(self._recent_row_count, INITIAL_ROW_LIMIT)

    def get_rows_per_record(self, source_name: str, default: float) -> float:
        return self.state.rows_per_record.get(source_name, default)

    def get_list_length(self, source_name: str) -> float:
        return self.state.list_lengths.get(source_name, DEFAULT_LIST_LENGTH)

    def record_page(self, source_name: str, record_count: int, row_count: int) -> None:
        self.state.list_lengths[source_name] = 0.95 * self.get_list_length(source_name) + 0.05 * record_count
        if record_count:
            weight, ratio = min(0.5, record_count / 200), row_count / record_count
            average = self.get_rows_per_record(source_name, max(4, ratio))
            self.state.rows_per_record[source_name] = (1 - weight) * average + weight * ratio

    def record_response(self, row_count: float, seconds: float) -> None:
        """Adjust the row limit. `seconds` is the service time, since queueing delay does not depend on page size."""
        self.response_count += 1
        self.service_seconds += seconds
        self._recent_seconds = 0.9 * self._recent_seconds + seconds
        self._recent_row_count = 0.9 * self._recent_row_count + row_count
        limit, ideal_row_count = self.row_limit, row_count * TARGET_SECONDS / max(seconds, 0.001)
        if seconds > TARGET_SECONDS:
            self.state.row_limit = max(MIN_ROW_LIMIT, limit / 4, min(limit, ideal_row_count))
        elif row_count >= limit / 4:  # a small response is a poor predictor for a large one
            self._ceiling = min(MAX_ROW_LIMIT, self._ceiling * 1.005)
            self.state.row_limit = min(self._ceiling, max(limit, min(ideal_row_count, 2 * row_count, 2 * limit)))

    def record_timeout(self, row_count: float) -> None:
        """Lower the row limit after a timeout, unless `row_count` is small, which indicates a single slow row."""
        if row_count >= self.row_limit / 2:
            self._ceiling = max(MIN_ROW_LIMIT, min(self._ceiling, 0.65 * row_count))
            self.state.row_limit = min(self.row_limit, self._ceiling)
