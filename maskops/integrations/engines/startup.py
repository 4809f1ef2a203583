"""What both plugins do before the first request: read the mode, check the engine, and compile."""

from __future__ import annotations

import ast
import importlib.metadata
import importlib.util
import logging
import os
import zlib
from pathlib import Path
from typing import Any, Literal, NamedTuple

import maskops
from maskops.dispatch.operations import CHOOSE, MASK
from maskops.ops.warming import warm_operations

MODE_VARIABLE = "MASKOPS_ENGINE"
Mode = Literal["mask", "sample"]


class Engine(NamedTuple):
    package: str
    folder: str
    """Where in the package the call sites are."""
    versions: str
    """The releases that the plugin is tested in."""
    call_sites: dict[Mode, dict[str, int]]
    """The `fingerprint` of each function that a mode replaces or counts on. "sample" needs all."""

    def mode(self) -> Mode | None:
        """None if the plugin is off. SGLang only logs an ordinary exception, so this exits."""
        given = os.environ.get(MODE_VARIABLE, "").strip()
        if not given:
            return None
        works = f"maskops {maskops.__version__} works with {self.package} {self.versions}"
        if given not in self.call_sites:
            raise SystemExit(f"{MODE_VARIABLE} is {given!r}; expected mask or sample. {works}.")
        mode: Mode = given
        sites = self.call_sites["mask"] | self.call_sites[mode]
        if changed := [site for site in sites if self.fingerprint(site) != sites[site]]:
            installed = importlib.metadata.version(self.package)
            raise SystemExit(
                f"{works}, and {self.package} {installed} differs in {', '.join(changed)}. "
                f"Install a version that works, or unset {MODE_VARIABLE}."
            )
        return mode

    def warm_up(self, mode: Mode, width: int, dtypes: list[Any], device: Any) -> None:
        """Compiles for logits of these dtypes, and logs the backends that serve the first."""
        import torch

        operations = [MASK, CHOOSE] if mode == "sample" else [MASK]
        logits = [torch.zeros(1, width, dtype=dtype, device=device) for dtype in dtypes]
        for like in logits:
            warm_operations(like, operations)
        words = maskops.allocate_token_bitmask(1, width)
        names = [maskops.explain(logits[0], words, operation=o.name).backend for o in operations]
        logging.getLogger(f"{self.package}.maskops").info(
            "maskops %s: mode %s, backend %s",
            maskops.__version__, mode, " and ".join(dict.fromkeys(names)),
        )  # fmt: skip

    def fingerprint(self, site: str) -> int | None:
        """A checksum of the names that a function such as "file.py:Class.method" uses.

        A new stage or argument changes it; comments and layout do not. It reads the file, so that
        nothing is imported early and another plugin's wrapper makes no difference.
        """
        file, _, qualified_name = site.partition(":")
        spec: Any = importlib.util.find_spec(self.package)
        try:
            node: Any = ast.parse((Path(spec.origin).parent / self.folder / file).read_bytes())
            for name in qualified_name.split("."):
                node = {getattr(child, "name", None): child for child in node.body}[name]
        except (OSError, KeyError):
            return None
        names = {
            getattr(part, field, None) for part in ast.walk(node) for field in ("id", "attr", "arg")
        }
        parameters = [parameter.arg for parameter in node.args.args]
        return zlib.crc32(" ".join(parameters + sorted(filter(None, names))).encode())
