"""Credentials reach no error, and no notebook that papermill saves."""

import pickle
import traceback

import pytest

import benchlib
from benchlib import BenchlibError
from benchlib.base.typed_values import argument_of
from benchlib.cli.run_papermill import with_secrets_moved
from benchlib.notebook import settings

SIGNED = "https://me:SECRET@127.0.0.1:9/a.tar?Signature=SECRET&Expires=1"


@pytest.mark.parametrize("url", [SIGNED, "https://127.0.0.1:9/a?SECRET", "az://box/a.tar?sv=1&sig=SECRET"])
def test_an_error_drops_the_login_and_the_query_of_any_url(url):
    error = pickle.loads(pickle.dumps(BenchlibError(f"Cannot read {url!r} or {url}. Check s3://b/a?.tar.")))
    assert "SECRET" not in f"{error} {error!r} {error.args}"
    assert str(error).endswith(". Check s3://b/a?.tar.")


@pytest.mark.parametrize(
    "call",
    [
        lambda tree: benchlib.load(tree, split=SIGNED),
        lambda tree: benchlib.load(tree, recipe=SIGNED),
        lambda tree: benchlib.load({"url": SIGNED}),
        lambda tree: benchlib.convert(tree, SIGNED),
        lambda tree: benchlib.read_results(SIGNED),
        lambda tree: benchlib.load_regression(SIGNED, y="y"),
    ],
)
def test_a_url_in_the_wrong_place_is_not_echoed(tree, call):
    with pytest.raises(BenchlibError) as caught:
        call(tree)
    assert "SECRET" not in "".join(traceback.format_exception(caught.value))


def test_make_bench_hands_secrets_over_in_the_environment(monkeypatch):
    given = [
        "in.ipynb",
        "-p",
        "source",
        SIGNED,
        "-r",
        "storage_options",
        '{"key": "SECRET"}',
        "-p",
        "root",
        "x",
    ]
    arguments, variables = with_secrets_moved(given)
    assert "SECRET" not in " ".join(arguments)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    values = [argument_of(*arguments[at : at + 2]) for at in (2, 5, 8)]
    assert values == [SIGNED, {"key": "SECRET"}, "x"]
    with pytest.raises(BenchlibError, match="environment variable ABSENT"):
        argument_of("source", "env:ABSENT")


@pytest.mark.parametrize(("name", "text"), [("source", SIGNED), ("storage_options", '{"secret": "SECRET"}')])
def test_a_notebook_refuses_a_secret_that_papermill_has_saved(monkeypatch, name, text):
    monkeypatch.setattr(settings, "_injected_names", lambda: [name])
    with pytest.raises(BenchlibError, match=f"-p {name} env:NAME"):
        settings.parameters(**{name: text})
    monkeypatch.setenv("MINE", text)
    assert "SECRET" in str(settings.parameters(**{name: "env:MINE"})[name])
