"""A command whose flags are the arguments of a public function."""

import argparse
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import benchlib
from benchlib.base.errors import BenchlibError, check_names
from benchlib.base.signatures import defaults, explanations, keywords
from benchlib.base.typed_values import argument_of

_CANNOT_BE_TYPED = (
    "transform",
    "target_transform",
    "batch_transform",
    "sampler",
    "batch_sampler",
    "generator",
)
_OF_A_FLAG = "option:"  # starts the name under which argparse keeps it


class Command(argparse.ArgumentParser):
    """Looks up its function's flags only once it is chosen, since that may import PyTorch."""

    function = ""  # its name in `benchlib`
    own_defaults: Mapping[str, Any] = {}

    def _add_flag(self, name: str, text: str, default: Any = None) -> None:
        if default not in (None, ()) and "default" not in text:
            text += f" (default: {str(default).lower() if isinstance(default, bool) else default})"
        how: dict[str, Any] = {
            "nargs": "?",
            "const": True,
            "default": argparse.SUPPRESS,
            "dest": _OF_A_FLAG + name,
        }
        flag = f"--{name.replace('_', '-')}"
        self.add_argument(flag, metavar="X", help=text.replace("`", "").replace("%", "%%"), **how)
        if "_" in name:
            self.add_argument(f"--{name}", help=argparse.SUPPRESS, **how)

    def _flags(self) -> list[str]:
        return [action.dest.removeprefix(_OF_A_FLAG) for action in self._actions]

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        if not self.function:
            return super().parse_known_args(args, namespace)
        function = getattr(benchlib, self.function)
        usual = defaults(function) | dict(self.own_defaults)
        by_place = inspect.signature(function).parameters.keys() - keywords(function)
        for name, text in explanations(function).items():
            if name not in (*by_place, *_CANNOT_BE_TYPED):
                self._add_flag(name, text, usual.get(name))
        if "plugin" in self._flags():  # whose backends have options of their own
            from benchlib.loading.planning import option_names
            from benchlib.loading.registry import import_plugins

            import_plugins(super().parse_known_args(args)[0].plugin)
            for name in option_names():
                if name not in self._flags():
                    self._add_flag(name, argparse.SUPPRESS)
        found, unknown = super().parse_known_args(args, namespace)
        self._refuse(unknown)
        return found, []

    def _refuse(self, words: Sequence[str]) -> None:
        names = [word[2:].partition("=")[0].replace("-", "_") for word in words if word.startswith("--")]
        check_names("option", names, list(dict.fromkeys(self._flags())))
        if words:
            raise BenchlibError(
                f"Cannot place {words[0]!r}. Give options as --name value, and lists with commas."
            )


def options_in(args: argparse.Namespace) -> dict[str, Any]:
    """Returns the flags that were given, as the arguments of the command's function."""
    texts = {
        name.removeprefix(_OF_A_FLAG): text
        for name, text in vars(args).items()
        if name.startswith(_OF_A_FLAG)
    }
    return {name: argument_of(name, text) for name, text in texts.items()}
