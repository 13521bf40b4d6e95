"""Write the API reference, `docs/api/`, from the source's signatures and docstrings. `make api` runs this."""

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


def members(cls: Any) -> Iterator[str]:
    """Its fields, inherited ones too, and the methods and properties that it documents itself."""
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
    for name, each in cls.members.items():
        if each.docstring and name not in fields and name[0] != "_":
            yield f"- `.{signature(each, typed=False) if each.is_function else name}` {one_line(prose(each))}"


def page(module: Any) -> str:
    exported = module.exports or [n for n, m in module.members.items() if not m.is_alias and n[0] != "_"]
    lines = [f"# `{module.path}`", prose(module)]
    for name in sorted(map(str, exported), key=str.lower):
        member = module.members[name]
        member = member.final_target if member.is_alias else member
        if member.is_module and name in member.members:  # A function that has its module's name.
            member = member.members[name]
        if member.is_function:
            lines += [f"## `{name}`", f"```text\n{signature(member)}\n```", prose(member)]
        elif member.is_class:
            bases = ", ".join(f"`{base}`" for base in member.bases)
            lines += [f"## `{name}`", f"A subclass of {bases}." * bool(bases), prose(member)]
            lines.append("\n".join(members(member)))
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
    return {"README.md": index} | {file: page(module) for file, module in modules.items()}


if __name__ == "__main__":
    for file, text in pages().items():
        (DOCS / "api" / file).write_text(text, "utf-8")
