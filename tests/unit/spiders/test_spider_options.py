import pytest
from scrapy.settings import Settings

from copima.exceptions import UsageError
from copima.spiders.ignored_settings import describe_ignored_settings
from copima.spiders.options import load_plain_spider_config, load_spider_config


@pytest.fixture(autouse=True)
def empty_environment(monkeypatch, tmp_path):
    monkeypatch.setattr("os.environ", {"HOME": str(tmp_path)})
    monkeypatch.chdir(tmp_path)


def create_settings(project=None, command_line=None):
    settings = Settings(project)
    settings.setdict(command_line or {}, "cmdline")
    return settings


@pytest.mark.parametrize(
    ("project", "command_line", "expected"),
    [
        ({}, {}, {"retries": None, "timeout": 65}),
        ({"CONCURRENT_REQUESTS": 32, "CONCURRENT_REQUESTS_PER_DOMAIN": 3}, {}, {"concurrency": 3}),
        ({"CONCURRENT_REQUESTS": 500}, {}, {"concurrency": 64}),
        ({"CONCURRENT_REQUESTS": 2, "COPIMA_CONCURRENCY": 5}, {}, {"concurrency": 5}),
        ({"COPIMA_CONCURRENCY": 5}, {"CONCURRENT_REQUESTS": "2"}, {"concurrency": 2}),
        ({"DOWNLOAD_TIMEOUT": 7, "RETRY_TIMES": 4}, {}, {"timeout": 7, "retries": 4}),
        ({"RETRY_TIMES": 4}, {"RETRY_ENABLED": "False"}, {"retries": 0, "outage_minutes": 0}),
        ({"RETRY_ENABLED": False}, {"RETRY_ENABLED": "1"}, {"retries": None}),
    ],
)
def test_load_spider_config_translates_scrapy_settings(project, command_line, expected):
    options = load_spider_config(create_settings(project, command_line), {}).options
    assert {name: getattr(options, name) for name in expected} == expected


def test_invalid_scrapy_setting_is_error_only_for_copima_spider():
    settings = create_settings({"CONCURRENT_REQUESTS": "many"})
    with pytest.raises(UsageError, match="COPIMA_CONCURRENCY"):
        load_spider_config(settings, {})
    assert "concurrency" not in load_plain_spider_config(settings).sources


@pytest.mark.parametrize(
    ("project", "expected_names"),
    [
        ({}, []),
        ({"ROBOTSTXT_OBEY": False, "COOKIES_ENABLED": False, "DEPTH_LIMIT": 0, "DOWNLOAD_DELAY": 1}, []),
        ({"ROBOTSTXT_OBEY": "True", "RETRY_HTTP_CODES": [404]}, ["ROBOTSTXT_OBEY", "RETRY_HTTP_CODES"]),
        ({"SPIDER_MIDDLEWARES": {"mine.Middleware": 1}}, ["SPIDER_MIDDLEWARES"]),
    ],
)
def test_describe_ignored_settings_names_only_those_that_request_something(project, expected_names):
    assert [message.split()[0] for message in describe_ignored_settings(Settings(project))] == expected_names
