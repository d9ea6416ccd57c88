"""One HTML page that needs no network and runs no script."""

import base64
import html
from collections.abc import Mapping, Sequence

from meshsim.support.tables import html_table
from meshsim.workloads.explanation import Section

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1f2328; background: white;
       max-width: 62rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
h1 { font-size: 1.6rem; margin-bottom: 0 }
h2 { font-size: 1.2rem; margin-top: 2.2rem; border-bottom: 1px solid #d1d9e0 }
h3 { font-size: 1rem; margin-bottom: 0.3rem }
nav a { margin-right: 1rem }
dl { display: flex; flex-wrap: wrap; gap: 0.8rem 2.5rem }
dt { color: #59636e } dd { margin: 0; font-size: 1.35rem }
div { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; min-width: 60% }
th, td { padding: 0.2rem 0.7rem; border-bottom: 1px solid #e6eaef; overflow-wrap: break-word }
th { color: #59636e; font-weight: 500 }
td[style*=right] { white-space: nowrap }
img { max-width: 100% }
"""


def page(
    title: str,
    is_measured: bool,
    figures: Mapping[str, str],
    chapters: Mapping[str, Sequence[Section | bytes | str]],
) -> str:
    """A chapter is made of tables, PNG pictures and sentences. All text is escaped."""
    title = html.escape(title)
    origin = (
        "measured by a profiler" if is_measured else "predicted by meshsim, and none is measured"
    )
    cards = (f"<div><dt>{html.escape(k)}<dd>{html.escape(v)}</div>" for k, v in figures.items())
    links = (f'<a href="#part{i}">{html.escape(name)}</a>' for i, name in enumerate(chapters))
    body = (
        f'<h2 id="part{i}">{html.escape(name)}</h2>' + "\n".join(_part(p, name) for p in parts)
        for i, (name, parts) in enumerate(chapters.items())
    )
    return "\n".join(
        [
            '<!doctype html><html lang="en"><meta charset="utf-8">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f'<link rel="icon" href="data:,"><title>{title}</title><style>{_STYLE}</style>',
            f"<h1>{title}</h1><p>All times are {origin}.</p>",
            f"<dl>{''.join(cards)}</dl><nav>{' '.join(links)}</nav>",
            *body,
            "</html>\n",
        ]
    )


def _part(part: Section | bytes | str, chapter: str) -> str:
    if isinstance(part, Section):
        return f"<h3>{html.escape(part.title)}</h3>{html_table(*part[1:])}"
    if isinstance(part, bytes):
        data = base64.b64encode(part).decode()
        return f'<p><img alt="{html.escape(chapter)}" src="data:image/png;base64,{data}"></p>'
    return f"<p>{html.escape(part)}</p>"
