"""Notes, tables and bars, each as HTML and as text."""

from collections.abc import Sequence

from IPython.display import display

from .._base import text
from . import html_page, palette, views


def bundle(notes: Sequence[str], header: Sequence[str] = (), rows: Sequence[Sequence[object]] = ()) -> dict[str, str]:
    """The first note heads the table, and the others follow it."""
    first, *rest = notes
    html = html_page.note(first) + (html_page.table(header, rows) if rows else "") + "".join(map(html_page.note, rest))
    plain = [first, *([html_page.text_table(header, rows)] if rows else []), *rest]
    return {"text/plain": text.encodable("\n".join(plain)), "text/html": html_page.standalone(html)}


def say(notes: Sequence[str]) -> None:
    if views.in_notebook():
        display(bundle(notes), raw=True)
    else:
        print(bundle(notes)["text/plain"])


def bar(width: float, colour: str) -> str:
    return f'<div style="width:{width:.1%};height:10px;background-color:{colour}"></div>'


def progress(done: int, total: int, failed: int) -> dict[str, str]:
    words = f"{done} of {text.count(total, 'config')}" + f", {failed} failed" * bool(failed)
    filled = f'<div class="nbd-bar" style="width:300px">{bar(done / max(1, total), palette.colour(0))}</div>'
    row = f'<div style="display:flex;align-items:center">{filled}{html_page.note(words)}</div>'
    return {"text/plain": f"Sweep: {words}", "text/html": html_page.standalone(row)}
