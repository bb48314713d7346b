import pytest

from copima.config.load import load_config_levels

SECRET = "s3cr3t-of-no-known-shape"


@pytest.mark.parametrize("reference", ["${env.NAME}", "${NAME}", "$NAME", "${UNSET_NAME:-value}"])
def test_load_expands_each_reference_syntax(home, user_file, monkeypatch, reference):
    monkeypatch.setenv("NAME", "value")
    user_file.write_text(
        f"gitlab:\n  token: {reference}\n  headers: 'X-Key: {reference}'\n  host: {reference}.example.org\n"
        f"output:\n  directory: $HOME/mirror-{reference}\nscope:\n  groups:\n    - {reference}/tools"
    )
    options = load_config_levels({}, {}).options
    assert (options.token, options.host) == ("value", "https://value.example.org")
    assert options.headers == "X-Key: value"
    assert (options.output, options.group) == (home / "mirror-value", ("value/tools",))


@pytest.mark.parametrize(
    ("key", "raw_value", "expected"),
    [
        ("gitlab.account", "$${env.HOME}", "${env.HOME}"),
        ("gitlab.account", "$$HOME", "$HOME"),
        ("gitlab.account", "cost$5", "cost$5"),
        ("repository.filesExclude", "routes/$id.tsx", ["routes/$id.tsx"]),
    ],
)
def test_load_keeps_literal_dollar_sign(get_option, user_file, key, raw_value, expected):
    user_file.write_text(f"{key}: {raw_value}")
    assert get_option(key)[0] == expected


@pytest.mark.parametrize("text", ["|\n    A: 1\n    B: $NAME", "{A: 1, B: $NAME}", "\n    - A: 1\n    - 'B: $NAME'"])
def test_load_accepts_headers_as_string_mapping_or_list(user_file, monkeypatch, text):
    monkeypatch.setenv("NAME", "value")
    user_file.write_text(f"gitlab:\n  headers: {text}")
    assert load_config_levels({}, {}).options.headers == "A: 1\nB: value"


def test_load_keeps_dollar_sign_inside_secret(user_file):
    user_file.write_text("oauth:\n  clientSecret: ab$HOME")
    assert load_config_levels({}, {}).options.oauth_client_secret == "ab$HOME"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("gitlab.token: $UNSET_NAME", "UNSET_NAME, which is not set"),
        ("gitlab.token: $s3cr3t", "a variable that is not set"),
        ("output.directory: $UNSET_NAME/mirror", "UNSET_NAME, which is not set"),
        ("output.directory: $(pwd)/mirror", "no shell commands"),
        ("output.directory: '%USERPROFILE%\\mirror'", "${env.NAME}"),
        ("output.directory: ${{ env.HOME }}", "${env.NAME}"),
        ("gitlab.host: ${env.GITLAB_TOKEN}.example.org", "may not use"),
        ("gitlab.host: $GITLAB_TOKEN.example.org", "may not use"),
        ("scope.groups: ${env.COPY}", "may not use"),
        ("output.directory: ${env.OTHER_API_KEY}", "may not use"),
        ("extends: ${env.GITLAB_TOKEN}", "may not use"),
        ("portal.githubToken: $GITLAB_TOKEN", "may not use"),
    ],
)
def test_load_rejects_invalid_reference_without_printing_secret(copima, user_file, monkeypatch, text, cause):
    for name, value in {"GITLAB_TOKEN": SECRET, "COPY": f"Bearer {SECRET}", "OTHER_API_KEY": "other"}.items():
        monkeypatch.setenv(name, value)
    user_file.write_text(text)
    result = copima("config", "validate")
    assert result.exit_code == 2 and cause in result.stderr
    assert "s3cr3t" not in result.stderr


@pytest.mark.parametrize(
    ("name", "value"), [("COPIMA_OUTPUT", "$HOME/mirror"), ("COPIMA_STATE_DIR", "${HOME}"), ("GITLAB_TOKEN", "$NAME")]
)
def test_load_rejects_unexpanded_reference_in_environment(copima, monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    result = copima("config", "show")
    assert result.exit_code == 2 and f"{name} starts with an unexpanded variable" in result.stderr


def test_set_writes_reference_unexpanded(copima, get_option, home, user_file):
    copima("config", "set", "output", "$HOME/mirror")
    assert "directory: $HOME/mirror" in user_file.read_text()
    assert get_option("output.directory")[0] == str(home / "mirror")


def test_set_escapes_dollar_sign_in_working_directory(copima, get_option, home, monkeypatch):
    (home / "$HOME").mkdir()
    monkeypatch.chdir(home / "$HOME")
    copima("config", "set", "output", "mirror")
    assert get_option("output.directory")[0] == str(home / "$HOME/mirror")
