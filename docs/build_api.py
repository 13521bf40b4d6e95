"""Write the API reference, `docs/api/`, from the source's signatures and docstrings. `make api` runs this."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import griffe

DOCS = Path(__file__).parent
MODULES = (
    *("", "agents", "agents.continual", "agents.dreamer", "envs", "theory", "theory.fiber", "analysis"),
    *("stats", "plots", "ladder", "coupling", "studies", "texts", "pretrained"),
)


def prose(member: Any) -> str:
    """A docstring as Markdown."""
    parts, options = [], {"warnings": False, "returns_multiple_items": False, "returns_named_value": False}
    for section in member.docstring.parse("google", **options) if member.docstring else ():
        if isinstance(section.value, str):
            parts.append(section.value)
        else:
            labels = (f"`{each.name}`" if each.name else "Returns" for each in section.value)
            notes = (one_line(each.description) for each in section.value)
            parts.append("\n".join(map("- {}: {}".format, labels, notes)))
    return re.sub(r"docs/(\w+\.md)", r"[\1](../\1)", "\n\n".join(parts))


def one_line(text: str) -> str:
    return " ".join(text.split())


def default(value: Any, module: Any) -> str:
    """A constant of the module is given by its value."""
    constant = module.members.get(str(value))
    if constant is not None and constant.name.isupper() and not constant.is_alias:
        value = constant.value
    if isinstance(value, griffe.ExprCall) and str(value.function) in ("dataclasses.field", "_static"):
        given = {each.name: each.value for each in value.arguments if isinstance(each, griffe.ExprKeyword)}
        value = f"{given['default_factory']}()" if "default_factory" in given else given.get("default")
    return "" if value is None else f" = {value}"


def signature(function: Any, *, typed: bool = True) -> str:
    words, kinds = [], griffe.ParameterKind
    for each in function.parameters:
        if each.kind is kinds.keyword_only and not any(word.startswith("*") for word in words):
            words.append("*")
        stars = {kinds.var_positional: "*", kinds.var_keyword: "**"}.get(each.kind, "")
        if each.name not in ("self", "cls"):
            hint = f": {each.annotation}" if typed and each.annotation else ""
            words.append(stars + each.name + hint + ("" if stars else default(each.default, function.module)))
    inside = ", ".join(words)
    if typed and len(inside) > 70:
        inside = "".join(f"\n    {word}," for word in words) + "\n"
    return f"{function.name}({inside})" + f" -> {function.returns}" * typed


def members(cls: Any, listed: set[str]) -> Iterator[str]:
    """Its fields, and its documented methods. Those of a base in `listed` are left to that entry."""
    owners = [*cls.mro()[::-1], cls]
    fields = {
        name: each
        for owner in owners
        for name, each in owner.members.items()
        if each.is_attribute and "property" not in each.labels and each.annotation and name[0] != "_"
    }
    for name, each in fields.items():
        notes = (prose(owner.members[name]) for owner in owners[::-1] if name in owner.members)
        field = f"{name}: {each.annotation}{default(each.value, each.module)}"
        yield f"- `{field}` {one_line(next(filter(None, notes), ''))}".strip()
    inherited = itertools.takewhile(lambda owner: owner.path not in listed, cls.mro())
    methods = {name: each for owner in [*inherited][::-1] for name, each in owner.members.items()}
    for name, each in (methods | cls.members).items():
        if each.docstring and name not in fields and name[0] != "_":
            yield f"- `.{signature(each, typed=False) if each.is_function else name}` {one_line(prose(each))}"


def exports(module: Any) -> Iterator[tuple[str, Any]]:
    names = module.exports or [n for n, m in module.members.items() if not m.is_alias and n[0] != "_"]
    for name in sorted(map(str, names), key=str.lower):
        member = module.members[name]
        member = member.final_target if member.is_alias else member
        yield name, member.members.get(name, member) if member.is_module else member  # Named as its module.


def page(module: Any, listed: set[str]) -> str:
    lines = [f"# `{module.path}`", prose(module)]
    for name, member in exports(module):
        if member.is_function:
            lines += [f"## `{name}`", f"```text\n{signature(member)}\n```", prose(member)]
        elif member.is_class:
            bases = next((f"`{base.name}`" for base in member.mro() if base.path in listed), "")
            lines += [f"## `{name}`", f"A subclass of {bases}." * bool(bases), prose(member)]
            lines.append("\n".join(members(member, listed)))
        elif member.is_attribute and member.docstring:
            lines += [f"## `{name}`", prose(member)]
    return "\n\n".join(filter(None, lines)) + "\n"


def pages() -> dict[str, str]:
    """Each file's text, by its name."""
    package = griffe.load("scst_jax", search_paths=[DOCS.parent], allow_inspection=False)
    modules = {f"{name or 'scst'}.md": package[name] if name else package for name in MODULES}
    index = "# API reference\n\nBuilt from the docstrings by `make api`.\n\n| Module | Holds |\n|---|---|\n"
    for file, module in modules.items():
        index += f"| [`{module.path}`]({file}) | {prose(module).splitlines()[0]} |\n"
    index += (
        "\nIn annotations, `Count` is a whole number from 1, `Natural` one from 0,\n"
        "`NonNegative` a float from 0, and `Fraction` a float from 0 to 1.\n"
    )
    listed = {member.path for module in modules.values() for _, member in exports(module)}
    return {"README.md": index} | {file: page(module, listed) for file, module in modules.items()}


if __name__ == "__main__":
    for file, text in pages().items():
        (DOCS / "api" / file).write_text(text, "utf-8")
