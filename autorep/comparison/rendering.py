"""Rendering of the report's templates, with escaping for HTML and Markdown."""

import re
from collections.abc import Mapping
from typing import Literal

import jinja2
from markupsafe import Markup, escape

_CODE_SPAN = re.compile(r"`([^`]+)`")
_MARKDOWN_SPECIAL_CHARACTER = re.compile(r"[\\`*_\[\]<>#|$&~]")
_WHITESPACE = re.compile(r"\s+")


def render_template(name: Literal["page.html", "page.md"], context: Mapping[str, object]) -> str:
    """Render a template. Its filter ``format_code_spans`` keeps names in backticks as code."""
    is_html = name.endswith(".html")
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("autorep", "comparison"),
        autoescape=is_html,
        finalize=None if is_html else _escape_markdown,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["format_code_spans"] = (
        _format_html_code_spans if is_html else _format_markdown_code_spans
    )
    return environment.get_template(name).render(context)


def _format_html_code_spans(text: str) -> Markup:
    return Markup(_CODE_SPAN.sub(r"<code>\1</code>", str(escape(text))))


def _format_markdown_code_spans(text: str) -> Markup:
    # `split` returns the code spans at the odd indices.
    parts = _CODE_SPAN.split(_WHITESPACE.sub(" ", text))
    formatted = (
        f"`{part}`" if index % 2 else _escape_markdown(part) for index, part in enumerate(parts)
    )
    return Markup("".join(formatted))


def _escape_markdown(value: object) -> str:
    """Escape every value in the Markdown template, as Jinja's autoescape does for HTML."""
    if isinstance(value, Markup):
        return str(value)
    return _MARKDOWN_SPECIAL_CHARACTER.sub(r"\\\g<0>", _WHITESPACE.sub(" ", str(value)))
