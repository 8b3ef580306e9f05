"""A Griffe extension that prepares the docstrings for the reference, from the source alone.

It finds the docstrings that the package assigns as it is imported, leaves the models to their own page, and
turns Sphinx's roles into Markdown.
"""

import ast
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path

import griffe
from mkdocs.plugins import get_plugin_logger

DOCS = Path(__file__).parent.parent / "docs"
_PUBLIC_MODULES = ("processes", "finance", "tensor", "stride")
_log = get_plugin_logger("docstrings")


def _objects(parent: griffe.Object) -> Iterator[griffe.Object]:
    yield parent
    for member in list(parent.members.values()):
        if not member.is_alias:
            yield from _objects(member)


def _describe(member: griffe.Object, text: str) -> None:
    model = member.package.docstring
    member.docstring = griffe.Docstring(
        text, parent=member, parser=model.parser, parser_options=model.parser_options
    )


def _copy_assigned_docstrings(module: griffe.Module) -> None:
    """Follow ``name.__doc__ = "..."``."""
    for name, text in re.findall(r'^(\w+)\.__doc__ = ("(?:""(?s:.*?)""|.*)")', module.source, re.MULTILINE):
        _describe(module[name], ast.literal_eval(text))


def _original(member: griffe.Object) -> griffe.Object:
    """What ``member`` is another name for, as after ``trace = tr``, or else itself."""
    member = member.final_target if member.is_alias else member
    is_synonym = member.is_attribute and isinstance(member.value, griffe.ExprName)
    return member.parent.members.get(member.value.name, member) if is_synonym else member


def _describe_synonym(member: griffe.Object) -> None:
    original = _original(member)
    if original is not member and not original.is_alias and original.docstring and not member.docstring:
        _describe(member, f"Another name for ``{original.name}``.")


def _show_fields(kind: griffe.Class) -> None:
    """Give a named tuple the signature that lists its fields."""
    if "NamedTuple" in map(str, kind.bases):
        fields = [name for name, member in kind.attributes.items() if "property" not in member.labels]
        plain = griffe.ParameterKind.positional_or_keyword
        parameters = griffe.Parameters(*[griffe.Parameter(name, kind=plain) for name in ("self", *fields)])
        kind.set_member("__init__", griffe.Function("__init__", parameters=parameters))


def _complete_tensor_names(tensor: griffe.Module) -> None:
    """Describe the names of ``tensor`` that are methods of a map, come from a factory, or are constants."""
    methods = tensor["TensorMap"].final_target.all_members
    factory = tensor["_operations._gradients.gradient_functions"]
    made = griffe.visit("made", factory.filepath, textwrap.dedent(factory.source.partition('"""\n')[2]))
    for name, function in made.functions.items():
        tensor.set_member(name, function)
        _describe(function, function.docstring.value)
    vect = tensor["Vect"].final_target
    _describe(vect, vect.parent["_Vect"].docstring.value)
    for name in tensor.exports:
        member = tensor[name]
        if member.docstring:
            continue
        if name in methods and member.is_attribute:
            method = _original(methods[name])
            parameters = griffe.Parameters(*[each for each in method.parameters if each.name != "cls"])
            tensor.set_member(name, griffe.Function(name, parameters=parameters, returns=method.returns))
            _describe(tensor[name], method.docstring.value)
        elif name in methods:
            _describe(member.final_target, methods[name].docstring.value)
        elif name in tensor["_symmetry._sectors"].attributes:
            _describe(member.final_target, "A built-in :class:`SectorType`.")


def _markdown(text: str, links: dict[str, str]) -> str:
    def reference(match: re.Match) -> str:
        name = match[1]
        return f"[`{name}`]{links[name]}" if name in links else f"`{name}`"

    def formula(match: re.Match) -> str:
        return f"```math\n{' '.join(match[1].split())}\n```"

    def page(match: re.Match) -> str:
        title = (DOCS / match[1]).read_text().partition("\n")[0].removeprefix("# ")
        return f"[{title}](../{match[1]})"

    def returns(match: re.Match) -> str:
        """As a paragraph, since Griffe would take the words before a colon for a type."""
        return f"**Returns:** {textwrap.dedent(match[1])}"

    text = re.sub(r"^Returns:\n((?: .*\n?|\n)*)", returns, text, flags=re.MULTILINE)
    text = re.sub(r"^\.\. math::\s*(.+(?:\n .+)*)", formula, text, flags=re.MULTILINE)
    text = re.sub(r":math:`(.*?)`", r"$`\1`$", text, flags=re.DOTALL)
    text = re.sub(r":(?:class|func|meth|attr):`(.*?)`", reference, text)
    text = re.sub(r"\bdocs/([\w-]+\.md)", page, text)
    return re.sub(r"^Example:$", "Examples:", text, flags=re.MULTILINE)


def _single_assignments(statement: ast.stmt) -> list[ast.stmt]:
    """Split ``a, b = x, y``, which Griffe passes over, into ``a = x`` and ``b = y``."""
    match statement:
        case ast.Assign(targets=[ast.Tuple(elts=names)], value=ast.Tuple(elts=values)):
            pairs = zip(names, values, strict=True)
            return [ast.copy_location(ast.Assign([name], value), statement) for name, value in pairs]
    return [statement]


class Docstrings(griffe.Extension):
    def on_module_node(self, *, node: ast.Module, **_: object) -> None:
        node.body = [single for statement in node.body for single in _single_assignments(statement)]

    def on_package(self, *, pkg: griffe.Module, **_: object) -> None:
        for each in _objects(pkg):
            if each.is_module:
                _copy_assigned_docstrings(each)
            elif each.is_attribute:
                _describe_synonym(each)
            elif each.is_class:
                _show_fields(each)
        _complete_tensor_names(pkg["tensor"])

        models = re.findall(r"^### (\w+)$", (DOCS / "models.md").read_text(), re.MULTILINE)
        links = {name: f"(../models.md#{name.lower()})" for name in models}
        pkg["processes"].exports = [name for name in pkg["processes"].exports if name not in models]

        # The statistics refer to their base class for the meaning of their arguments.
        statistic = griffe.Alias("Statistic", pkg["modelling._statistics.Statistic"])
        pkg["processes"].set_member("Statistic", statistic)
        pkg["processes"].exports.append("Statistic")

        links_by_module = {}
        for module in (pkg, *(pkg[name] for name in _PUBLIC_MODULES)):
            described = [name for name in module.exports if module[name].docstring]
            links_by_module[module.name] = {name: f"[{module.path}.{name}]" for name in described}
            links = links_by_module[module.name] | links
            for name in module.exports:
                if name not in described:
                    _log.warning("The reference finds no docstring for %s.%s.", module.path, name)

        for each in _objects(pkg):
            if each.docstring:
                # Both ``stride`` and ``tensor`` have a ``dot``: a docstring means that of its own module.
                own = [links_by_module.get(part, {}) for part in each.path.split(".")[1:3]]
                known = links | {name: link for found in own for name, link in found.items()}
                each.docstring.value = _markdown(each.docstring.value, known)
