import json
import sys

COMPONENTS_MODULE = "e2e.scrapy_project.components"


def enable_components(setting, **priorities):
    """Return the arguments that enable classes of components.py."""
    return set_setting(setting, {f"{COMPONENTS_MODULE}.{name}": priority for name, priority in priorities.items()})


def enable_pipelines(**priorities):
    return enable_components("ITEM_PIPELINES", **priorities)


def set_setting(name, value):
    return "-s", f"{name}={value if isinstance(value, str) else json.dumps(value)}"


def run_crawl(shell, *arguments, steps="areas,users,resources,repository", **options):
    return shell.run_command("crawl", "resources", "-a", f"steps={steps}", *arguments, program="scrapy", **options)


def run_sync(shell, *arguments, **options):
    return run_crawl(shell, "-a", "mode=sync", *arguments, **options)


def read_stats(shell):
    return json.loads((shell.working_directory / "stats.json").read_text())


def list_files_containing(directory, text):
    paths = (path for path in directory.rglob("*") if text in path.name or path.is_file())
    return [
        str(path.relative_to(directory)) for path in paths if text in path.name or text.encode() in path.read_bytes()
    ]


def run_scrapy(shell, *arguments, **options):
    return shell.run_command(*arguments, program="scrapy", **options)


def create_project(shell, settings="", spider=""):
    """Create another Scrapy project that has the add-on, and make it the project of `shell`."""
    package = shell.working_directory / "mine"
    package.mkdir()
    (package / "__init__.py").touch()
    (package / "spiders.py").write_text(spider)
    base_settings = 'SPIDER_MODULES = ["mine.spiders"]\nADDONS = {"copima.addon.Addon": 0}\nLOG_LEVEL = "WARNING"\n'
    (package / "settings.py").write_text(base_settings + settings)
    (shell.working_directory / "scrapy.cfg").write_text("[settings]\ndefault = mine.settings\n")
    shell.environment["SCRAPY_SETTINGS_MODULE"] = None


def add_working_directory_to_path():
    sys.path.insert(0, "")
