"""Notes, tables and bars, each as HTML and as text."""

from collections.abc import Sequence

from IPython.display import display

from .._base import text
from . import html_page, views


def bundle(notes: Sequence[str], header: Sequence[str] = (), rows: Sequence[Sequence[object]] = ()) -> dict[str, str]:
    """Return a MIME bundle in which the first note heads the table, and the others follow it."""
    first, *rest = notes
    html = html_page.note(first)
    plain = [first]
    if rows:
        html += html_page.table(header, rows)
        plain.append(html_page.text_table(header, rows))
    html += "".join(map(html_page.note, rest))
    plain += rest
    return {"text/plain": text.encodable("\n".join(plain)), "text/html": html_page.standalone(html)}


def say(notes: Sequence[str]) -> None:
    if views.in_notebook():
        display(bundle(notes), raw=True)
    else:
        print(bundle(notes)["text/plain"])


def progress(done: int, total: int, failed: int) -> dict[str, str]:
    words = f"{done} of {text.count(total, 'config')}"
    if failed:
        words += f", {failed} failed"
    return {
        "text/plain": f"Sweep: {words}",
        "text/html": html_page.standalone(html_page.progress_bar(done, total, words)),
    }
